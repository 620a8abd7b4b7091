// Puts `attention` and its gradient in place of the CPU kernels that scaled_dot_product_attention reaches last. So
// autocast, autograd and Inductor all still apply, provided that the results have those kernels' strides. Either pass
// may be ours while the other is PyTorch's.
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#include <torch/csrc/stable/ops.h>

#include <cmath>
#include <optional>
#include <stdexcept>

#include "call.h"
#include "choice.h"

namespace mie_torch {
namespace {

using torch::headeronly::ScalarType;
using torch::stable::detail::from;
using torch::stable::detail::to;

// The arguments that both passes have.
struct Request {
  Tensor query, key, value;
  double dropout;
  bool is_causal;
  std::optional<Tensor> mask;
  std::optional<double> scale;

  Request(const StableIValue* tensors, const StableIValue* options)
      : query(to<Tensor>(tensors[0])),
        key(to<Tensor>(tensors[1])),
        value(to<Tensor>(tensors[2])),
        dropout(to<double>(options[0])),
        is_causal(to<bool>(options[1])),
        mask(to<std::optional<Tensor>>(options[2])),
        scale(to<std::optional<double>>(options[3])) {}

  bool is_ours(Work work) const {
    const auto fits = [&](const Tensor& other) {
      return other.dim() == 4 && other.size(0) == query.size(0) && other.size(3) == query.size(3);
    };
    if (query.dim() != 4 || !fits(key) || !fits(value) || dropout != 0) {
      count(work, Outcome::kArguments);
      return false;
    }
    const auto sizes = query.sizes();
    Problem problem{work, query.scalar_type(), sizes[0] * sizes[1], sizes[2], key.size(2), sizes[3], is_causal};
    problem.is_grouped = sizes[1] > key.size(1);
    problem.is_biased_by_head = mask && mask->defined() && mask->dim() == 4 && mask->size(1) > 1 && mask->stride(1) > 0;
    return is_chosen(problem);
  }
};

// PyTorch keeps heads innermost, and 0 for a row without keys.
Tensor lse_for_pytorch(const Tensor& lse) {
  const int64_t batch = lse.size(0), heads = lse.size(1), queries = lse.size(2);
  Tensor laid_out = empty_on_cpu({batch, heads, queries}, {heads * queries, 1, heads}, ScalarType::Float);
  const auto* next = static_cast<const float*>(lse.const_data_ptr());
  auto* const out = static_cast<float*>(laid_out.mutable_data_ptr());
  for (int64_t row = 0; row < batch * heads; ++row) {
    float* const first = out + row / heads * heads * queries + row % heads;
    for (int64_t query = 0; query < queries; ++query, ++next) first[query * heads] = *next == -INFINITY ? 0 : *next;
  }
  return laid_out;
}

// Our backward pass takes a largest score and a sum of weights. With the log-sum-exp for the one, the other is 1.
Tensor statistics_from_pytorch(const Tensor& lse) {
  if (lse.dim() != 3 || lse.scalar_type() != ScalarType::Float) throw std::runtime_error("not a log-sum-exp");
  const int64_t batch = lse.size(0), heads = lse.size(1), queries = lse.size(2);
  Tensor terms = empty_on_cpu({batch, heads, queries, 2}, {2 * heads * queries, 2 * queries, 2, 1}, ScalarType::Float);
  torch::stable::fill_(terms, 1);
  Tensor largest = torch::stable::narrow(terms, 3, 0, 1);
  torch::stable::copy_(largest, torch::stable::unsqueeze(lse, 3));
  return terms;
}

// PyTorch's gradients have tokens outside heads.
Tensor gradient_for_pytorch(const Tensor& gradient) {
  const int64_t batch = gradient.size(0), heads = gradient.size(1), tokens = gradient.size(2), size = gradient.size(3);
  Tensor laid_out = empty_on_cpu({batch, heads, tokens, size}, {tokens * heads * size, size, heads * size, 1},
                                 gradient.scalar_type());
  return torch::stable::copy_(laid_out, gradient);
}

void flash_attention(StableIValue* stack, uint64_t, uint64_t) {
  Request call(stack, stack + 3);
  const auto serve = [&] {
    StableIValue ours[] = {from(call.query),     from(call.key),   from(call.value), from(call.mask),
                           from(call.is_causal), from(call.scale), from(false)};
    run_boxed(kernels::attention, ours);
    const Tensor out = to<Tensor>(ours[0]), lse = lse_for_pytorch(to<Tensor>(ours[1]));
    Tensor like = torch::stable::empty_like(call.query);
    stack[0] = from(like.strides().equals(out.strides()) ? out : torch::stable::copy_(like, out));
    stack[1] = from(lse);
  };
  if (call.is_ours(Work::kAttention) && attempt(Work::kAttention, serve)) return;
  // This reaches PyTorch's kernel without the dispatcher.
  AtenTensorHandle mask = call.mask ? call.mask->get() : nullptr, results[2] = {};
  const AOTITorchError failure = aoti_torch_cpu__scaled_dot_product_flash_attention_for_cpu(
      call.query.get(), call.key.get(), call.value.get(), call.dropout, call.is_causal, mask ? &mask : nullptr,
      call.scale ? &*call.scale : nullptr, &results[0], &results[1]);
  if (failure) throw std::runtime_error(last_torch_error());
  for (AtenTensorHandle result : results) *stack++ = from(Tensor(result));
}

void flash_attention_backward(StableIValue* stack, uint64_t, uint64_t) {
  const Tensor d_out = to<Tensor>(stack[0]), out = to<Tensor>(stack[4]), lse = to<Tensor>(stack[5]);
  Request call(stack + 1, stack + 6);
  const auto serve = [&] {
    const Tensor statistics = statistics_from_pytorch(lse);
    StableIValue ours[] = {from(d_out),      from(out),         from(statistics), from(call.query),
                           from(call.key),   from(call.value),  from(call.mask),  from(call.is_causal),
                           from(call.scale), from(std::nullopt)};
    run_boxed(kernels::attention_backward, ours);
    Tensor gradients[] = {to<Tensor>(ours[0]), to<Tensor>(ours[1]), to<Tensor>(ours[2])};
    for (Tensor& gradient : gradients) gradient = gradient_for_pytorch(gradient);
    for (const Tensor& gradient : gradients) *stack++ = from(gradient);
  };
  if (d_out.defined() && call.is_ours(Work::kAttentionBackward) && attempt(Work::kAttentionBackward, serve)) return;
  AtenTensorHandle mask = call.mask ? call.mask->get() : nullptr, results[3] = {};
  const AOTITorchError failure = aoti_torch_cpu__scaled_dot_product_flash_attention_for_cpu_backward(
      d_out.get(), call.query.get(), call.key.get(), call.value.get(), out.get(), lse.get(), call.dropout,
      call.is_causal, mask ? &mask : nullptr, call.scale ? &*call.scale : nullptr, &results[0], &results[1],
      &results[2]);
  if (failure) throw std::runtime_error(last_torch_error());
  for (AtenTensorHandle result : results) *stack++ = from(Tensor(result));
}

// The choice for `_torch/served_layer.py`, which does the rest.
void serves_layer(StableIValue* stack, uint64_t, uint64_t) {
  const ScalarType dtype = to<Tensor>(stack[0]).scalar_type();
  const int64_t heads = to<int64_t>(stack[1]), tokens = to<int64_t>(stack[2]), size = to<int64_t>(stack[3]);
  const bool fits = to<bool>(stack[4]);
  const bool serves = fits && is_chosen({Work::kAttentionLayer, dtype, heads, tokens, tokens, size});
  if (serves || !fits) count(Work::kAttentionLayer, serves ? Outcome::kServed : Outcome::kArguments);
  stack[0] = from(serves);
}

// An operator, so that PyTorch's warning about the replaced kernels reaches Python's filters. Other threads read the
// dispatcher's table without a lock, so they are never taken out again.
void install_attention(StableIValue*, uint64_t, uint64_t) {
  using torch::stable::detail::StableLibrary;
  [[maybe_unused]] static const StableLibrary& library =
      (new StableLibrary(StableLibrary::Kind::IMPL, "aten", "CPU", __FILE__, __LINE__))
          ->impl("_scaled_dot_product_flash_attention_for_cpu", flash_attention)
          .impl("_scaled_dot_product_flash_attention_for_cpu_backward", flash_attention_backward);
}

}  // namespace
}  // namespace mie_torch

STABLE_TORCH_LIBRARY_FRAGMENT(mie_ops_private, m) {
  m.def("install_attention() -> ()");
  m.def("serves_layer(Tensor weight, int heads, int tokens, int head_size, bool fits) -> bool");
}
STABLE_TORCH_LIBRARY_IMPL(mie_ops_private, CompositeExplicitAutograd, m) {
  m.impl("install_attention", mie_torch::install_attention);
  m.impl("serves_layer", mie_torch::serves_layer);
}
