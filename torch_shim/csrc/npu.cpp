#include "npu.h"

#include <dlfcn.h>
#include <torch/csrc/stable/c/shim.h>
#include <torch/csrc/stable/stableivalue_conversions.h>

#include <atomic>
#include <stdexcept>
#include <string>

namespace mie_torch {
namespace {

using StreamGetter = int32_t (*)(int32_t device, void** stream);

// torch_npu hands its launches to a worker thread. This getter waits until that thread has issued them all, though not
// for the device, so a launch that follows it cannot overtake them. A remembered stream would.
std::atomic<StreamGetter> drain_and_get_stream{nullptr};

void find_torch_npu(const char* operator_name) {
  if (drain_and_get_stream) return;
  void* library = dlopen("libtorch_npu.so", RTLD_NOLOAD | RTLD_LAZY);
  if (!library) {
    throw std::runtime_error(std::string(operator_name) +
                             ": the tensors are on a PrivateUse1 device, but torch_npu is not loaded");
  }
  drain_and_get_stream = reinterpret_cast<StreamGetter>(dlsym(library, "aoti_torch_get_current_npu_stream"));
  if (!drain_and_get_stream) {
    throw std::runtime_error(std::string(operator_name) +
                             ": this torch_npu lacks aoti_torch_get_current_npu_stream; use 2.10.0.post7 or later");
  }
}

bool is_plain_format(int64_t format) {
  constexpr int64_t kNchw = 0, kNhwc = 1, kNd = 2, kNcdhw = 30, kNcl = 47;
  return format == kNchw || format == kNhwc || format == kNd || format == kNcdhw || format == kNcl;
}

}  // namespace

void refuse_private_format(const char* operator_name, const torch::stable::Tensor& tensor) {
  find_torch_npu(operator_name);
  StableIValue stack[] = {torch::stable::detail::from(tensor)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("npu::get_npu_format", "", stack, TORCH_ABI_VERSION));
  const auto format = torch::stable::detail::to<int64_t>(stack[0]);
  if (is_plain_format(format)) return;
  std::string shape;
  for (const int64_t size : tensor.sizes()) shape += (shape.empty() ? "" : ", ") + std::to_string(size);
  throw std::runtime_error(std::string(operator_name) + ": the input of shape [" + shape + "] has the private format " +
                           std::to_string(format) + ", but must be ND; use torch_npu.npu_format_cast(tensor, 2)");
}

NpuLoan::NpuLoan(const char* operator_name, int32_t device, mie_context& context) : device_(device), guard_(device) {
  find_torch_npu(operator_name);
  // The guard does nothing for a device that torch_npu takes to be current, though this thread may have no context yet.
  guard_.set_index(device);
  if (drain_and_get_stream.load()(device, &context.stream)) {
    throw std::runtime_error(std::string(operator_name) + ": torch_npu could not give the current stream of npu:" +
                             std::to_string(device) + "; an earlier operation may have failed");
  }
  context.allocate = allocate;
  context.allocate_data = this;
}

void* NpuLoan::allocate(void* self, size_t bytes) noexcept try {
  NpuLoan& loan = *static_cast<NpuLoan*>(self);
  const int64_t size = static_cast<int64_t>(bytes), stride = 1;
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(1, &size, &stride, aoti_torch_dtype_uint8(), aoti_torch_device_type_privateuse1(),
                               loan.device_, &handle)) {
    return nullptr;
  }
  loan.workspaces_.push_back(torch::stable::Tensor(handle));
  // In deterministic mode PyTorch queues a fill of new memory, which must not land among our launches.
  void* stream = nullptr;
  return drain_and_get_stream.load()(loan.device_, &stream) ? nullptr : loan.workspaces_.back().data_ptr();
} catch (...) {
  return nullptr;
}

}  // namespace mie_torch
