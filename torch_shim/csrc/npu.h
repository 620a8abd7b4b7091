// What a call on NPU tensors borrows from torch_npu, which is found at run time and never linked.
#pragma once

#include <mie_ops.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/tensor.h>

#include <array>
#include <optional>
#include <string>
#include <vector>

namespace mie_torch {

// The bytes of an int8 matrix in NZ, as a contiguous tensor: [1, columns / 32, rows, 32].
using FractalShape = std::array<int64_t, 4>;

// A tensor in a private format, such as NZ, reports ordinary sizes and strides, so torch_npu has to be asked. It is
// refused unless those describe its bytes, or it `is_weight` and the result does.
std::optional<FractalShape> check_format(const char* operator_name, const torch::stable::Tensor& tensor,
                                         bool is_weight);

// Lends a context the device's current stream and PyTorch's allocator, and keeps the device current meanwhile. Create
// it after the outputs, so that the launch follows everything that PyTorch has queued.
class NpuLoan {
 public:
  NpuLoan(const char* operator_name, int32_t device, mie_context& context);
  NpuLoan(const NpuLoan&) = delete;
  NpuLoan& operator=(const NpuLoan&) = delete;

  // Takes the status of the call: raises its error, or puts its launches in torch_npu's task queue.
  void finish(mie_status status);

 private:
  static void* allocate(void* self, size_t bytes) noexcept;

  const char* operator_name_;
  int32_t device_;
  torch::stable::accelerator::DeviceGuard guard_;
  void* stream_ = nullptr;
  mie_launch* deferred_ = nullptr;
  // Freed when the call returns, as the inputs may be. Their memory outlasts the launch all the same: the allocator
  // gives it only to later work on the stream, and empties the queue before it gives any back to the device.
  std::vector<torch::stable::Tensor> workspaces_;
  std::string allocation_failure_;
};

}  // namespace mie_torch
