// What a call on NPU tensors borrows from torch_npu, which is found at run time and never linked.
#pragma once

#include <mie_ops.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/tensor.h>

#include <vector>

namespace mie_torch {

// A tensor in a private format, such as NZ, reports ordinary sizes and strides, so torch_npu has to be asked.
void refuse_private_format(const char* operator_name, const torch::stable::Tensor& tensor);

// Lends a context the device's current stream and PyTorch's allocator, and keeps the device current meanwhile. Create
// it after the outputs, so that the launch follows everything that PyTorch has queued.
class NpuLoan {
 public:
  NpuLoan(const char* operator_name, int32_t device, mie_context& context);
  NpuLoan(const NpuLoan&) = delete;
  NpuLoan& operator=(const NpuLoan&) = delete;

 private:
  static void* allocate(void* self, size_t bytes) noexcept;

  int32_t device_;
  torch::stable::accelerator::DeviceGuard guard_;
  // Freed as soon as the call returns: the allocator reuses memory in stream order.
  std::vector<torch::stable::Tensor> workspaces_;
};

}  // namespace mie_torch
