#include "tiling.h"

#include <dlfcn.h>

#include <algorithm>
#include <deque>
#include <map>
#include <unordered_set>

#include "acl.h"
#include "base/packages.h"

namespace makers {
namespace {

struct Format {
  int32_t origin = ACL_FORMAT_ND, storage = ACL_FORMAT_ND;
  char reserved[88] = {};
};

/// `gert::Tensor`
struct Tensor {
  Shape origin, storage;
  char reserved[40] = {};
  Format format{};
  uint32_t version = 0;
  int32_t dtype;
  const void *data, *manager = nullptr;
  size_t bytes;
  int32_t is_on_host;
  char more_reserved[84] = {};
  Shape strides;
  char last_reserved[48] = {};
};

/// `gert::CompileTimeTensorDesc`
struct Description {
  int64_t dtype;
  Format format{};
  char reserved[40] = {};
};

/// `gert::AnchorInstanceInfo`: which of the tensors belong to one input or output.
struct Instances {
  uint32_t first, count;
  char reserved[40] = {};
};

using Function = uint32_t (*)(void* context);

/// An element of what `GetOpImplFunctions` fills in.
struct Implementation {
  const char* type;
  Function infer_shape, infer_range, infer_dtype, tiling, parse;
  void* (*create_compile_info)();
  void* unused[3];
  std::vector<int> private_attributes;
  std::unordered_set<int> unique_attributes;
  void* reserved[6];
};

const Implementation* find(const std::string& type) {
  static const auto all = [] {
    std::map<std::string, const Implementation*> all;
    for (const std::string& package : standin::package_folders()) {
      const std::string path = package + "/op_impl/ai_core/tbe/op_tiling/liboptiling.so";
      void* library = dlopen(path.c_str(), RTLD_NOW);
      if (!library) continue;
      const size_t count = reinterpret_cast<size_t (*)()>(dlsym(library, "GetRegisteredOpNum"))();
      auto* list = new Implementation[count]();
      reinterpret_cast<int (*)(void*, size_t)>(dlsym(library, "GetOpImplFunctions"))(list, count);
      for (size_t at = 0; at < count; ++at) {
        if (list[at].tiling) all.emplace(list[at].type, &list[at]);
      }
    }
    return all;
  }();
  const auto found = all.find(type);
  return found == all.end() ? nullptr : found->second;
}

template <class Plain>
void append(std::string& bytes, const Plain& value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

/// `gert::RuntimeAttrs`: a count, a table of offsets, then the values, each ending in a zero.
std::string serialised(const std::vector<std::string>& attributes) {
  std::string table, values;
  append(table, attributes.size());
  table.resize(48);
  for (const std::string& attribute : attributes) {
    append(table, 48 + 8 * attributes.size() + values.size());
    values += attribute;
    values.resize(values.size() / 8 * 8 + 8);
  }
  return table + values;
}

Tensor tensor(const Operand& operand) {
  return {.origin = Shape(operand.shape),
          .storage = Shape(operand.shape),
          .dtype = operand.dtype,
          .data = operand.values ? operand.values->data() : nullptr,
          .bytes = operand.values ? operand.values->size() * sizeof(int64_t) : 0,
          .is_on_host = operand.values.has_value(),
          .strides = Shape(operand.strides)};
}

/// `gert::ComputeNodeInfo`. Adds the operands to `tensors`. An absent one keeps its place, on which a tiling may rely.
std::string describe(const Node& node, std::deque<std::optional<Tensor>>& tensors) {
  std::string descriptions, instances[2];
  uint32_t counts[2] = {};
  for (int side : {0, 1}) {
    for (const auto& operand : side == 0 ? node.inputs : node.outputs) {
      append(instances[side], Instances{counts[side]++, operand.has_value()});
      append(descriptions, Description{operand ? operand->dtype : -1});
      tensors.push_back(operand ? std::optional(tensor(*operand)) : std::nullopt);
    }
  }
  const std::string attributes = serialised(node.attributes);
  const auto name = reinterpret_cast<size_t>(node.type.c_str());
  const size_t head[10] = {
      name, name, node.inputs.size(), counts[0], counts[1], node.outputs.size(), attributes.size()};
  std::string bytes;
  append(bytes, head);
  return bytes + instances[0] + descriptions + attributes + instances[1];
}

/// Calls `function` on a `gert::KernelContext`. Each value is one word, and a number is held in the word itself.
bool succeeds(Function function, const std::string& node, std::vector<const void*> inputs,
              const std::vector<const void*>& outputs) {
  static const char* const kernel_names[16] = {"tiling", "tiling"};
  struct Value {
    const void *word, *deleter = nullptr;
  };
  std::deque<Value> values;
  std::vector<uintptr_t> context{inputs.size(), outputs.size(), reinterpret_cast<uintptr_t>(node.data()),
                                 reinterpret_cast<uintptr_t>(kernel_names), 0};
  const size_t first_output = context.size() + inputs.size();
  inputs.insert(inputs.end(), outputs.begin(), outputs.end());
  for (const void* word : inputs) context.push_back(reinterpret_cast<uintptr_t>(&values.emplace_back(word)));
  context[4] = reinterpret_cast<uintptr_t>(&context[first_output]);
  return function(context.data()) == 0;
}

}  // namespace

Shape::Shape(const std::vector<int64_t>& values) : rank(values.size()) { std::ranges::copy(values, sizes); }

std::optional<uint64_t> tile(const Node& node) {
  const Implementation* implementation = find(node.type);
  if (!implementation) return report("no package on the path has a tiling for this type"), std::nullopt;
  std::deque<std::optional<Tensor>> tensors;
  const std::string described = describe(node, tensors);

  // The platform has no state: services.cpp answers its methods.
  static char platform[256], no_compile_info[4096];
  void* compile_info = implementation->create_compile_info ? implementation->create_compile_info() : no_compile_info;
  if (implementation->parse &&
      !succeeds(implementation->parse, described, {"{}", platform, node.type.c_str()}, {compile_info})) {
    return std::nullopt;
  }

  std::vector<const void*> inputs, outputs(11);
  for (const auto& each : tensors) inputs.push_back(each ? &*each : nullptr);
  inputs.insert(inputs.end(), {compile_info, platform, nullptr, nullptr, nullptr});
  // Both start with their capacity and size. The workspaces' sizes follow five reserved words.
  static thread_local char buffer[1 << 20];
  uint64_t data[8] = {sizeof buffer, 0, reinterpret_cast<uintptr_t>(buffer)}, workspaces[32] = {16};
  outputs[3] = data;
  outputs[4] = workspaces;
  if (!succeeds(implementation->tiling, described, inputs, outputs)) return std::nullopt;
  return workspaces[7];
}

}  // namespace makers
