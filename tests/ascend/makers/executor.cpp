// The part of libnnopbase that a package's generated wrappers call, on the stand-in's descriptors and executors.
#include <algorithm>
#include <map>
#include <mutex>

#include "base/entry.h"
#include "tiling.h"

extern "C" aclnnStatus aclSetAclOpExecutorRepeatable(aclOpExecutor*);
extern "C" aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor*);

namespace makers {
namespace {

template <class Item>
struct Array {
  const Item* first;
  size_t count;

  const Item* begin() const { return first; }
  const Item* end() const { return first + count; }
};

/// One kernel that the package has built: a dtype and a format for each input and output.
struct Kernel {
  struct Form {
    int32_t dtype, format;
  };
  Array<Form> inputs, outputs;
};
using KernelsByChip = Array<Array<Kernel>>;

struct Pending : Node {
  const KernelsByChip* kernels = nullptr;
};

thread_local std::string message;

Pending& pending(aclOpExecutor* executor) {
  static std::mutex mutex;
  static auto& all = *new std::map<aclOpExecutor*, Pending>;
  const std::lock_guard lock(mutex);
  return all[executor];
}

std::optional<Operand> operand(const aclTensor* tensor) {
  if (!tensor) return std::nullopt;
  return Operand{tensor->shape, tensor->strides, tensor->dtype, std::nullopt};
}

bool fits(const std::vector<std::optional<Operand>>& operands, Array<Kernel::Form> forms) {
  return std::ranges::equal(operands, forms,
                            [](const auto& operand, auto form) { return !operand || operand->dtype == form.dtype; });
}

bool has_kernel(const Pending& node) {
  return std::ranges::any_of(*node.kernels, [&](auto kernels) {
    return std::ranges::any_of(kernels, [&](const Kernel& kernel) {
      return fits(node.inputs, kernel.inputs) && fits(node.outputs, kernel.outputs);
    });
  });
}

}  // namespace

void report(const char* text) {
  message += std::string(text) + " ";
  standin::api("the makers' code", [] { standin::fail(ACLNN_ERR_PARAM_INVALID, message); }, standin::Fallible::kNo);
}

bool is_a3() { return standin::chip() == standin::kA3; }

}  // namespace makers

using namespace makers;

extern "C" {

aclOpExecutor* NnopbaseGetExecutor(void*, const char* type, char*, uint32_t inputs, char*, uint32_t outputs, char*,
                                   uint32_t attributes) {
  message.clear();
  aclOpExecutor* executor = nullptr;
  uint64_t unused = 0;
  standin::first_call(__func__, type, {.package = "makers", .chips = standin::kA2A3, .type = type}, &unused, &executor,
                      [](standin::Call&) { return nullptr; });
  Pending& node = pending(executor) = {};
  node.type = type;
  node.inputs.resize(inputs);
  node.outputs.resize(outputs);
  node.attributes.resize(attributes);
  return executor;
}

aclnnStatus NnopbaseAddInput(aclOpExecutor* executor, const aclTensor* tensor, uint32_t index) {
  pending(executor).inputs.at(index) = operand(tensor);
  return ACL_SUCCESS;
}

aclnnStatus NnopbaseAddIgnoreContinuesInput(aclOpExecutor* executor, const aclTensor* tensor, uint32_t index) {
  return NnopbaseAddInput(executor, tensor, index);
}

aclnnStatus NnopbaseAddIntArrayInput(aclOpExecutor* executor, const aclIntArray* list, uint32_t index) {
  if (list) pending(executor).inputs.at(index) = Operand{{std::ssize(list->values)}, {1}, ACL_INT64, list->values};
  return ACL_SUCCESS;
}

aclnnStatus NnopbaseAddOutput(aclOpExecutor* executor, const aclTensor* tensor, uint32_t index) {
  pending(executor).outputs.at(index) = operand(tensor);
  return ACL_SUCCESS;
}

aclnnStatus NnopbaseAddAttrWithDtype(aclOpExecutor* executor, const char* bytes, size_t size, size_t index, int32_t) {
  pending(executor).attributes.at(index).assign(bytes, size);
  return ACL_SUCCESS;
}

aclnnStatus NnopbaseAddSupportList(aclOpExecutor* executor, const KernelsByChip* kernels) {
  pending(executor).kernels = kernels;
  return ACL_SUCCESS;
}

aclnnStatus NnopbaseAddSocNameList(aclOpExecutor* executor, const KernelsByChip* kernels) {
  return NnopbaseAddSupportList(executor, kernels);
}

aclnnStatus NnopbaseRunForWorkspace(aclOpExecutor* executor, uint64_t* workspace_size) {
  const Pending& node = pending(executor);
  const bool is_built = !node.kernels || has_kernel(node);
  if (const auto size = is_built ? tile(node) : std::nullopt) return *workspace_size = *size, ACL_SUCCESS;
  aclSetAclOpExecutorRepeatable(executor);
  aclDestroyAclOpExecutor(executor);
  report(is_built ? "The tiling failed." : "No kernel was built for these dtypes.");
  return is_built ? ACLNN_ERR_INNER_TILING_ERROR : ACLNN_ERR_PARAM_INVALID;
}

// No kernel runs. The journal shows that the makers' code has accepted the call.
aclnnStatus NnopbaseRunWithWorkspace(aclOpExecutor* executor, aclrtStream stream, void* workspace, uint64_t size) {
  const std::string type = pending(executor).type;
  standin::with_lock([&] {
    standin::journal().launches.push_back({.name = "aclnn" + type, .package = "makers", .workspace_size = size});
  });
  return standin::second_call(type.c_str(), workspace, size, executor, stream);
}

// Our plans pass only contiguous tensors, so there is never a second executor that copies.
aclnnStatus NnopbaseGetUnContiguousTensors(aclOpExecutor*, const void** tensors) {
  *tensors = nullptr;
  return ACL_SUCCESS;
}

aclnnStatus NnopbaseGetUnContExecutor(aclOpExecutor*, aclOpExecutor** copies, size_t* workspace_size) {
  *copies = nullptr;
  *workspace_size = 0;
  return ACL_SUCCESS;
}

aclnnStatus NnopbaseCreateExecutorSpace(void** space) {
  *space = space;
  return ACL_SUCCESS;
}

aclnnStatus aclGetDataType(const aclTensor* tensor, aclDataType* dtype) { return *dtype = tensor->dtype, ACL_SUCCESS; }

// `aclTensor::GetDataType` and `GetViewShape`, which vllm-ascend's hand-written wrappers call.
int32_t _ZNK9aclTensor11GetDataTypeEv(const aclTensor* tensor) { return tensor->dtype; }

const Shape* _ZNK9aclTensor12GetViewShapeEv(const aclTensor* tensor) {
  thread_local std::map<const aclTensor*, Shape> shapes;
  return &(shapes[tensor] = Shape(tensor->shape));
}
}

// Profiling and caching. An answer of 0 also means that no cached executor matches.
#define IGNORED(name) \
  extern "C" int64_t name() { return 0; }

IGNORED(NnopbaseAddParamName)
IGNORED(NnopbaseAddTilingId)
IGNORED(NnopbaseDisableOptionalInput)
IGNORED(NnopbaseGetApiFunc)
IGNORED(NnopbaseMatchArgs)
IGNORED(NnopbaseMsprofSysTime)
IGNORED(NnopbaseReportApiInfo)
IGNORED(NnopbaseSetMatchArgsFlag)
IGNORED(NnopbaseSetUnContExecutor)
IGNORED(NnopbaseSupportTensorV2)
