// The two-phase call: decoding and recording arguments, executors and the workspace.
#include "base/entry.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <unordered_set>

#include "base/packages.h"

struct aclOpExecutor {
  standin::Call call;
  bool cached, repeatable = false;
};

namespace standin {
namespace {

constexpr uint64_t kWorkspaceBytes = 1536;
constexpr size_t kMaxRank = 8;

auto& executors = *new std::unordered_set<aclOpExecutor*>;
/// CANN caches executors. Here every one but an operator's first counts as a hit.
auto& operators_seen = *new std::unordered_set<std::string>;

aclOpExecutor& find(aclOpExecutor* executor) {
  if (!executors.contains(executor)) violation("an executor was used that is unknown or already consumed");
  return *executor;
}

void destroy(aclOpExecutor* executor) {
  executors.erase(executor);
  --live().executors;
  delete executor;
}

std::string shortest(double value) {
  char text[32];
  return {text, std::to_chars(text, text + sizeof text, value).ptr};
}

std::string format_name(aclFormat format) {
  switch (format) {
    case ACL_FORMAT_ND:
      return "ND";
    case ACL_FORMAT_NCL:
      return "NCL";
    case ACL_FORMAT_NCHW:
      return "NCHW";
    case ACL_FORMAT_NCDHW:
      return "NCDHW";
    case ACL_FORMAT_FRACTAL_NZ:
      break;
  }
  fail(ACLNN_ERR_PARAM_INVALID, "format " + std::to_string(format) + " is not a plain one");
}

/// Elements from the first to one past the last, checked against the declared storage.
int64_t checked_span(const std::string& name, const aclTensor& raw) {
  int64_t span = 1, storage = 1;
  for (size_t axis = 0; axis < raw.shape.size(); ++axis) {
    if (raw.shape[axis] < 0 || raw.strides[axis] < 0) violation(name + " has a negative size or stride");
    span += (raw.shape[axis] - 1) * raw.strides[axis];
  }
  for (int64_t size : raw.storage) storage *= size;
  if (raw.offset < 0 || raw.offset + span > storage) violation(name + " reaches past its declared storage");
  return span;
}

/// A tensor of nibbles as the bytes that hold them, halved along its dense axis. Any other is unchanged.
aclTensor in_bytes(aclTensor raw) {
  if (raw.dtype != ACL_FLOAT4_E2M1) return raw;
  const auto halve = [](int64_t& nibbles) {
    require(nibbles % 2 == 0, "a 4-bit tensor's rows must be whole bytes");
    nibbles /= 2;
  };
  require(std::ranges::count(raw.strides, 1) == 1 && raw.storage.size() == 1, "a 4-bit tensor has one dense axis");
  for (size_t axis = 0; axis < raw.shape.size(); ++axis)
    halve((raw.strides[axis] == 1 ? raw.shape : raw.strides)[axis]);
  halve(raw.offset);
  halve(raw.storage[0]);
  return raw;
}

void require_own_kernel(const std::string& name, const Entry& entry) {
  const std::string package = package_with_kernel(entry.type ? entry.type : name.substr(sizeof "aclnn" - 1));
  if (package.empty() || package == entry.package) return;
  violation(name + " of " + entry.package + " would drive the kernel of " + package);
}

}  // namespace

Call::Call(const char* name, const Entry& entry) : entry_(entry) {
  record_.name = name;
  record_.package = entry.package;
  record_.cores[0] = thread_cores();
}

void Call::record(const char* name, const char* c_type, const std::string& value) {
  record_.arguments.push_back({name, c_type, value, "", 0});
}

void Call::borrow(const char* name, const void* handle, Kind kind) {
  const uint64_t serial = serial_number(handle, kind);
  if (!serial) violation(record_.name + ": " + name + " is not a live descriptor of the right kind");
  borrowed_.push_back({name, handle, kind, serial});
}

void Call::decode_tensor(const char* name, const aclTensor* raw, bool required, Tensor& tensor, bool is_nz) {
  tensor.name = name;
  if (!raw && required) fail(ACLNN_ERR_PARAM_NULLPTR, tensor.name + " is null");
  if (!raw) return record(name, "aclTensor*", "null");
  borrow(name, raw, Kind::kTensor);
  require(raw->shape.size() <= kMaxRank, "a tensor has at most 8 axes");
  tensor.present = true;
  tensor.dtype = raw->dtype;
  const aclTensor stored = in_bytes(*raw);
  tensor.shape = stored.shape;
  tensor.strides = stored.strides;
  const bool has_padded_pages = entry_.strides == Strides::kPaddedPages && tensor.rank() >= 3 && tensor.size(0) > 0;
  if (entry_.strides != Strides::kAny && !(has_padded_pages ? tensor[0] : tensor).contiguous()) {
    fail(ACLNN_ERR_PARAM_INVALID, tensor.name + " must be contiguous");
  }
  record(name, "aclTensor*", to_text(raw->dtype) + to_text(raw->shape));
  record_.arguments.back().layout = "strides " + to_text(raw->strides) + " offset " + std::to_string(raw->offset) +
                                    " " + (is_nz ? "NZ" : format_name(raw->format)) + " storage " +
                                    to_text(raw->storage);
  if (tensor.elements() == 0) return;
  const size_t bytes = element_size(raw->dtype);
  const char* start = raw->data + stored.offset * bytes;
  tensor.region = device_region(start, checked_span(name, stored) * bytes, record_.name + ": " + name);
  record_.arguments.back().address = reinterpret_cast<uintptr_t>(start);
  tensors_.push_back(tensor);
}

void Call::decode(const char* name, const aclTensor* raw, In& tensor) { decode_tensor(name, raw, true, tensor); }

void Call::decode(const char* name, const aclTensor* raw, MaybeIn& tensor) { decode_tensor(name, raw, false, tensor); }

void Call::decode(const char* name, const aclTensor* raw, Out& tensor) {
  decode_tensor(name, raw, true, tensor);
  outputs_.push_back(tensor);
}

void Call::decode(const char* name, const aclTensor* raw, MaybeOut& tensor) {
  decode_tensor(name, raw, false, tensor);
  if (tensor) outputs_.push_back(tensor);
}

void Call::decode(const char* name, const aclTensor* raw, InOut& tensor) {
  decode_tensor(name, raw, true, tensor);
  in_place_ = true;
}

void Call::decode(const char* name, const aclTensor* raw, Fractal& tensor) {
  require(raw && raw->format == ACL_FORMAT_FRACTAL_NZ && raw->shape.size() == 4, "a weight must be in NZ");
  require(raw->storage == Shape{1, raw->shape[1], 1, raw->shape[2] / 16, 16, 32}, "a weight's storage is not NZ's");
  decode_tensor(name, raw, true, tensor, true);
}

void Call::decode_list(const char* name, const aclTensorList* raw, bool required, Tensor& tensor) {
  if (raw) borrow(name, raw, Kind::kTensorList);
  const size_t count = raw ? raw->tensors.size() : 0;
  if (count > 1) violation(std::string(name) + ": a list of several tensors is not modelled");
  decode_tensor(name, count ? raw->tensors[0] : nullptr, required, tensor);
  record_.arguments.back().c_type = "aclTensorList*";
}

void Call::decode(const char* name, const aclTensorList* raw, List& tensor) { decode_list(name, raw, true, tensor); }

void Call::decode(const char* name, const aclTensorList* raw, MaybeList& tensor) {
  decode_list(name, raw, false, tensor);
}

void Call::decode(const char* name, const aclTensorList* raw, OutList& tensor) {
  decode_list(name, raw, true, tensor);
  outputs_.push_back(tensor);
}

void Call::decode(const char* name, const aclIntArray* raw, MaybeInts& list) {
  if (!raw) return record(name, "aclIntArray*", "null");
  borrow(name, raw, Kind::kIntArray);
  list = {true, raw->values};
  record(name, "aclIntArray*", to_text(list.values));
}

void Call::decode(const char* name, const aclScalar* raw, Scalar& scalar) {
  if (!raw) fail(ACLNN_ERR_PARAM_NULLPTR, std::string(name) + " is null");
  borrow(name, raw, Kind::kScalar);
  record(name, "aclScalar*", shortest(scalar.value = raw->value));
}

void Call::decode(const char* name, const char* raw, Text& text) {
  if (!raw) fail(ACLNN_ERR_PARAM_NULLPTR, std::string(name) + " is null");
  record(name, "char*", text = raw);
}

void Call::decode(const char* name, int64_t raw, int64_t& value) {
  record(name, "int64_t", std::to_string(value = raw));
}

void Call::decode(const char* name, int32_t raw, int32_t& value) {
  record(name, "int32_t", std::to_string(value = raw));
}

void Call::decode(const char* name, int8_t raw, int8_t& value) { record(name, "int8_t", std::to_string(value = raw)); }

void Call::decode(const char* name, aclDataType raw, aclDataType& value) {
  record(name, "aclDataType", to_text(value = raw));
}

void Call::decode(const char* name, double raw, double& value) { record(name, "double", shortest(value = raw)); }

void Call::decode(const char* name, bool raw, bool& value) { record(name, "bool", (value = raw) ? "true" : "false"); }

// Small operators ask for none, so that callers meet both cases.
uint64_t Call::workspace_size() const { return in_place_ ? 0 : kWorkspaceBytes; }

void Call::launch(void* workspace, uint64_t size, aclrtStream stream) {
  if (late_failure) fail(ACLNN_ERR_INNER_TILING_ERROR, late_failure->message);
  if (!kernel) return enqueue(stream, nullptr);
  for (const Borrowed& borrowed : borrowed_) {
    if (serial_number(borrowed.handle, borrowed.kind) != borrowed.serial) {
      violation(name() + ": " + borrowed.name + " was destroyed before the second call");
    }
  }
  if (size < workspace_size()) violation(name() + ": the workspace is smaller than requested");
  std::vector<Region> regions;
  for (const Tensor& tensor : tensors_) regions.push_back(tensor.region);
  Region scratch;
  if (size > 0) regions.push_back(scratch = device_region(workspace, size, name() + ": the workspace"));
  for (const Region& region : regions) {
    if (region.block->device != current_device()) fail(ACL_ERROR_RT_STREAM_CONTEXT, "memory of another device");
  }
  enqueue(stream, [=, name = name(), outputs = outputs_, kernel = kernel] {
    try {
      // A tensor that shares memory with the workspace is lost, whether it is an input or an output.
      if (scratch.block) std::memset(scratch.host(), kPoison, scratch.size);
      for (const Tensor& output : outputs) output.poison_unprepared();
      kernel();
      if (scratch.block) std::memset(scratch.host(), kPoison, scratch.size);
    } catch (const Error& error) {
      fail(error.status, name + ": " + error.message);
    }
  });
  record_.stream = reinterpret_cast<uintptr_t>(stream);
  record_.device = current_device();
  record_.workspace_size = size;
  record_.cores[1] = thread_cores();
  journal().launches.push_back(record_);
}

aclnnStatus first_call(const char* function, const char* name, const Entry& entry, uint64_t* workspace_size,
                       aclOpExecutor** executor, const std::function<Kernel(Call&)>& plan) {
  return api(function, [&] {
    if (!workspace_size || !executor) fail(ACLNN_ERR_PARAM_NULLPTR, "workspaceSize or executor is null");
    if (!(entry.chips & chip())) fail(ACLNN_ERR_INNER_FIND_KERNEL_ERROR, "no kernel for " + soc_name());
    Call call(name, entry);
    if (computing()) {
      require_own_kernel(name, entry);
      try {
        call.kernel = plan(call);
      } catch (const Error& error) {
        if (!entry.tiles_late) throw;
        call.late_failure = error;
      }
    }
    *workspace_size = call.workspace_size();
    executors.insert(*executor = new aclOpExecutor{std::move(call), !operators_seen.insert(name).second});
    ++live().executors;
  });
}

aclnnStatus second_call(const char* name, void* workspace, uint64_t workspace_size, aclOpExecutor* executor,
                        aclrtStream stream) {
  const auto launch = [&] {
    Call& call = find(executor).call;
    if (call.name() != name) violation(std::string(name) + " was given an executor of " + call.name());
    call.launch(workspace, workspace_size, stream);
  };
  // The executor is consumed even when the launch fails.
  const auto consume = [&] {
    if (executors.contains(executor) && !executor->repeatable) destroy(executor);
  };
  const aclnnStatus status = api(name, launch);
  with_lock(consume);
  return status;
}

void require(bool holds, const char* rule) {
  if (!holds) fail(ACLNN_ERR_PARAM_INVALID, rule);
}

void require_dtype(const Tensor& tensor, std::initializer_list<aclDataType> allowed) {
  if (!tensor || std::find(allowed.begin(), allowed.end(), tensor.dtype) != allowed.end()) return;
  fail(ACLNN_ERR_PARAM_INVALID, tensor.name + " cannot be " + to_text(tensor.dtype));
}

void require_form(const Tensor& tensor, aclDataType dtype, const Shape& shape) {
  if (!tensor || (tensor.dtype == dtype && tensor.shape == shape)) return;
  fail(ACLNN_ERR_PARAM_INVALID, tensor.name + " is " + to_text(tensor.dtype) + to_text(tensor.shape) +
                                    ", but must be " + to_text(dtype) + to_text(shape));
}

void require_absent(std::initializer_list<Tensor> tensors) {
  for (const Tensor& tensor : tensors) {
    if (tensor) fail(ACLNN_ERR_PARAM_INVALID, tensor.name + " must be null");
  }
}

}  // namespace standin

using namespace standin;

extern "C" {

aclnnStatus aclSetAclOpExecutorRepeatable(aclOpExecutor* executor) {
  const auto body = [&] {
    if (find(executor).cached) fail(ACLNN_ERR_INNER, "an executor from the cache cannot be made repeatable");
    executor->repeatable = true;
  };
  return api(__func__, body, Fallible::kNo);
}

aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor* executor) {
  const auto body = [&] {
    if (!find(executor).repeatable && !executor->cached) violation("a new executor must be repeatable to be destroyed");
    destroy(executor);
  };
  return api(__func__, body, Fallible::kNo);
}
}
