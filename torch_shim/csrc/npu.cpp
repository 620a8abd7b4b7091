#include "npu.h"

#include <dlfcn.h>
#include <torch/csrc/stable/c/shim.h>
#include <torch/csrc/stable/stableivalue_conversions.h>

#include <functional>
#include <memory>
#include <stdexcept>
#include <utility>

#include "call.h"

namespace mie_torch {
namespace {

template <class Function>
Function* find(void* library, const char* symbol) {
  return reinterpret_cast<Function*>(dlsym(library, symbol));
}

// torch_npu hands its launches to a worker thread, so one made straight on the stream could overtake them.
struct TorchNpu {
  void* library;

  // Its interface for other packages' operators. The first two apply the stream's core limits to the calling thread.
  void* (*get_stream)() = find<void*()>(library, "_Z12GetAclStreamv");
  void (*enter_task)(void* stream) = find<void(void*)>(library, "_Z19InitExecSubTheadCtxPv");
  void (*enqueue)(const std::string& name, const std::function<int()>& task) =
      find<void(const std::string&, const std::function<int()>&)>(
          library, "_Z10RunAclCallRKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEERKSt8functionIFivEE");

  // These bring CANN's process-wide deterministic mode up to date. Releases 2.11 and 2.12 do it through the third.
  uint32_t (*deterministic_level)() = find<uint32_t()>(library, "_ZN7c10_npu21GetDeterministicLevelEv");
  void (*apply_deterministic_level)(int64_t level, bool is_enabled, bool is_aclnn) =
      find<void(int64_t, bool, bool)>(library, "_ZN6at_npu6native23ApplyDeterministicLevelElbb");
  void (*apply_settings)() = find<void()>(library, "_Z13SetExecConfigv");
};

const TorchNpu& torch_npu(const char* operator_name) {
  static const TorchNpu found = [&] {
    void* library = dlopen("libtorch_npu.so", RTLD_NOLOAD | RTLD_LAZY);
    if (!library) {
      throw std::runtime_error(std::string(operator_name) +
                               ": the tensors are on a PrivateUse1 device, but torch_npu is not loaded");
    }
    const TorchNpu functions{library};
    // The names spell the parameters' types, and the last is right only for this kind of string.
    if (!(_GLIBCXX_USE_CXX11_ABI && functions.get_stream && functions.enter_task && functions.enqueue)) {
      throw std::runtime_error(std::string(operator_name) +
                               ": this torch_npu does not export its task queue; use 2.10.0.post7 or later");
    }
    return functions;
  }();
  return found;
}

// The stable ABI lacks `torch.are_deterministic_algorithms_enabled()`. Where it cannot be asked, yes is the safe
// answer.
bool wants_determinism(void* library) {
  static const auto context = find<void*()>(library, "_ZN2at13globalContextEv");
  static const auto is_enabled = find<bool(void*)>(library, "_ZNK2at7Context23deterministicAlgorithmsEv");
  return !context || !is_enabled || is_enabled(context());
}

int64_t storage_offset(const torch::stable::Tensor& tensor) {
  int64_t offset = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_offset(tensor.get(), &offset));
  return offset;
}

bool is_plain_format(int64_t format) {
  constexpr int64_t kNchw = 0, kNhwc = 1, kNd = 2, kNcdhw = 30, kNcl = 47;
  return format == kNchw || format == kNhwc || format == kNd || format == kNcdhw || format == kNcl;
}

}  // namespace

std::optional<FractalShape> check_format(const char* operator_name, const torch::stable::Tensor& tensor,
                                         bool is_weight) {
  torch_npu(operator_name);
  StableIValue stack[] = {torch::stable::detail::from(tensor)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("npu::get_npu_format", "", stack, TORCH_ABI_VERSION));
  const auto format = torch::stable::detail::to<int64_t>(stack[0]);
  if (is_plain_format(format)) return {};
  // NZ cuts the last two axes into tiles of 16 rows by 32 bytes.
  constexpr int64_t kNz = 29, kRows = 16, kBytes = 32;
  const auto sizes = tensor.sizes();
  if (format == kNz && sizes.size() >= 2 && tensor.is_contiguous() && storage_offset(tensor) == 0) {
    int32_t dtype = 0;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &dtype));
    const auto width = static_cast<int64_t>(aoti_torch_dtype_element_size(dtype));
    const int64_t rows = sizes[sizes.size() - 2], bytes = sizes[sizes.size() - 1] * width;
    if (rows % kRows == 0 && bytes % kBytes == 0 && width <= 2) {
      if (bytes == kBytes && sizes.size() == 4) return {};
      if (is_weight && width == 1 && sizes.size() == 2) return FractalShape{1, bytes / kBytes, rows, kBytes};
    }
  }
  std::string shape;
  for (const int64_t size : tensor.sizes()) shape += (shape.empty() ? "" : ", ") + std::to_string(size);
  throw std::runtime_error(std::string(operator_name) + ": the input of shape [" + shape + "] has the private format " +
                           std::to_string(format) + ", but must be ND; use torch_npu.npu_format_cast(tensor, 2)");
}

NpuLoan::NpuLoan(const char* operator_name, int32_t device, mie_context& context)
    : operator_name_(operator_name), device_(device), guard_(device) {
  const TorchNpu& npu = torch_npu(operator_name);
  // The guard does nothing for a device that torch_npu takes to be current, though this thread may have no context yet.
  guard_.set_index(device);
  stream_ = npu.get_stream();
  // CANN would take null for its own default stream, which is not ordered with torch_npu's.
  if (!stream_) {
    throw std::runtime_error(std::string(operator_name) + ": torch_npu could not give the current stream of npu:" +
                             std::to_string(device) + "; an earlier operation may have failed");
  }
  context.stream = stream_;
  context.deferred = &deferred_;
  context.allocate = allocate;
  context.allocate_data = this;
  context.deterministic = wants_determinism(npu.library);
  // Most gradients' tilings read that mode, and not an argument.
  if (npu.deterministic_level && npu.apply_deterministic_level) {
    npu.apply_deterministic_level(npu.deterministic_level(), context.deterministic, true);
  } else if (npu.apply_settings) {
    npu.apply_settings();
  }
}

void NpuLoan::finish(mie_status status) {
  if (!allocation_failure_.empty()) throw std::runtime_error(operator_name_ + allocation_failure_);
  if (status != MIE_OK) throw std::runtime_error(mie_last_error());
  // After a failure torch_npu drops the tasks that are still queued.
  using Owner = std::unique_ptr<mie_launch, decltype(&mie_launch_discard)>;
  const auto launch = std::make_shared<Owner>(deferred_, mie_launch_discard);
  const TorchNpu& npu = torch_npu(operator_name_);
  npu.enqueue(std::string("mie_ops::") + operator_name_, [&npu, launch, name = operator_name_, stream = stream_] {
    npu.enter_task(stream);
    if (mie_launch_run(launch->release()) != MIE_OK)
      throw std::runtime_error(std::string(name) + ": " + mie_last_error());
    return 0;
  });
}

void* NpuLoan::allocate(void* self, size_t bytes) noexcept try {
  NpuLoan& loan = *static_cast<NpuLoan*>(self);
  const int64_t size = static_cast<int64_t>(bytes), stride = 1;
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(1, &size, &stride, aoti_torch_dtype_uint8(), aoti_torch_device_type_privateuse1(),
                               loan.device_, &handle)) {
    loan.allocation_failure_ =
        ": could not allocate " + std::to_string(bytes) + " bytes of workspace: " + last_torch_error();
    return nullptr;
  }
  loan.workspaces_.push_back(torch::stable::Tensor(handle));
  return loan.workspaces_.back().data_ptr();
} catch (...) {
  return nullptr;
}

}  // namespace mie_torch
