// Puts `attention` in place of the CPU kernel that scaled_dot_product_attention reaches last. So autocast, Inductor and
// PyTorch's backward pass all still apply, provided that the results have that kernel's strides.
//
// The choice is made here, because a trip through Python would slow every small call that stays with PyTorch.
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#include <torch/csrc/stable/ops.h>

#include <atomic>
#include <cmath>
#include <mutex>
#include <optional>
#include <stdexcept>

#include "call.h"

namespace mie_torch {
namespace {

using torch::stable::detail::from;
using torch::stable::detail::to;

// Which calls are served. `_torch/accelerate.py` has the same numbers.
enum Reach : int64_t { kNothing, kFloat32, kEveryFloat, kSlowerCallsToo };
std::atomic<int64_t> reach{kNothing}, served_calls{0};

struct Request {
  Tensor query, key, value;
  double dropout;
  bool is_causal;
  std::optional<Tensor> mask;
  std::optional<double> scale;
};

// Where a gain was measured, after the copy that lays the results out.
bool is_faster(const Request& call, bool is_f32) {
  const int64_t heads = call.query.size(1), queries = call.query.size(2), size = call.query.size(3);
  const int64_t keys = call.key.size(2);
  const double work = static_cast<double>(call.query.numel()) * static_cast<double>(keys);
  // PyTorch widens 16-bit keys slowly for one query, and reads a key again for each head of its group.
  if (queries == 1 && !is_f32) return work >= 1 << 18;
  if (queries <= 16 && heads > call.key.size(1)) return work >= 1 << 22;
  if (call.is_causal || !is_f32) return work >= 1 << 23 && size <= 256 && (queries >= 64 || keys <= 128);
  const bool is_biased = call.mask && call.mask->dim() == 4 && call.mask->size(1) > 1 && call.mask->stride(1) > 0;
  return work >= (size <= 64 ? 1 << 25 : 1 << 28) && size <= 128 && queries >= 128 && !is_biased;
}

bool is_ours(const Request& call) {
  if (reach == kNothing) return false;
  const bool is_f32 = call.query.scalar_type() == torch::headeronly::ScalarType::Float;
  const bool fits = call.query.dim() == 4 && call.key.dim() == 4 && call.value.dim() == 4 &&
                    call.value.size(3) == call.query.size(3) && call.dropout == 0;
  return fits && reach >= (is_f32 ? kFloat32 : kEveryFloat) && (reach == kSlowerCallsToo || is_faster(call, is_f32));
}

// PyTorch keeps heads innermost, and 0 for a row without keys.
Tensor lse_for_pytorch(const Tensor& lse) {
  const int64_t sizes[] = {lse.size(0), lse.size(1), lse.size(2)}, strides[] = {sizes[1] * sizes[2], 1, sizes[1]};
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(3, sizes, strides, aoti_torch_dtype_float32(),
                                                  aoti_torch_device_type_cpu(), 0, &handle));
  Tensor laid_out(handle);
  const auto* next = static_cast<const float*>(lse.const_data_ptr());
  auto* const out = static_cast<float*>(laid_out.mutable_data_ptr());
  for (int64_t row = 0; row < sizes[0] * sizes[1]; ++row) {
    float* const first = out + row / sizes[1] * strides[0] + row % sizes[1];
    for (int64_t query = 0; query < sizes[2]; ++query, ++next)
      first[query * strides[2]] = *next == -INFINITY ? 0 : *next;
  }
  return laid_out;
}

// False for a call that we refuse. PyTorch may take it, or refuse it in its own words.
bool run_ours(const Request& call, StableIValue* results) {
  StableIValue stack[] = {from(call.query),     from(call.key),   from(call.value), from(call.mask),
                          from(call.is_causal), from(call.scale), from(false)};
  try {
    kernels::attention(stack, std::size(stack), 2);
  } catch (const std::runtime_error&) {
    return false;
  }
  const Tensor out = to<Tensor>(stack[0]), lse = to<Tensor>(stack[1]);
  Tensor like = torch::stable::empty_like(call.query);
  results[0] = from(like.strides().equals(out.strides()) ? out : torch::stable::copy_(like, out));
  results[1] = from(lse_for_pytorch(lse));
  ++served_calls;
  return true;
}

void flash_attention(StableIValue* stack, uint64_t, uint64_t) {
  Request call{to<Tensor>(stack[0]),
               to<Tensor>(stack[1]),
               to<Tensor>(stack[2]),
               to<double>(stack[3]),
               to<bool>(stack[4]),
               to<std::optional<Tensor>>(stack[5]),
               to<std::optional<double>>(stack[6])};
  if (is_ours(call) && run_ours(call, stack)) return;
  // This reaches PyTorch's kernel without the dispatcher.
  AtenTensorHandle mask = call.mask ? call.mask->get() : nullptr, out = nullptr, lse = nullptr;
  const AOTITorchError failure = aoti_torch_cpu__scaled_dot_product_flash_attention_for_cpu(
      call.query.get(), call.key.get(), call.value.get(), call.dropout, call.is_causal, mask ? &mask : nullptr,
      call.scale ? &*call.scale : nullptr, &out, &lse);
  if (failure) throw std::runtime_error(last_torch_error());
  stack[0] = from(Tensor(out));
  stack[1] = from(Tensor(lse));
}

// An operator, so that PyTorch's warning about the replaced kernel reaches Python's filters.
void accelerate(StableIValue* stack, uint64_t, uint64_t) {
  using torch::stable::detail::StableLibrary;
  // Other threads read the dispatcher's table without a lock, so it changes once, on import, and is never put back.
  static std::once_flag once;
  std::call_once(once, [] {
    static auto* const library = new StableLibrary(StableLibrary::Kind::IMPL, "aten", "CPU", __FILE__, __LINE__);
    library->impl("_scaled_dot_product_flash_attention_for_cpu", flash_attention);
  });
  reach = to<int64_t>(stack[0]);
  stack[0] = from(served_calls.load());
}

}  // namespace
}  // namespace mie_torch

// Gives the number of calls served so far.
STABLE_TORCH_LIBRARY_FRAGMENT(mie_ops_private, m) { m.def("accelerate(int reach) -> int"); }
STABLE_TORCH_LIBRARY_IMPL(mie_ops_private, CompositeExplicitAutograd, m) {
  m.impl("accelerate", mie_torch::accelerate);
}
