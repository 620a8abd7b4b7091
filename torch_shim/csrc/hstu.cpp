#include "call.h"

namespace mie_torch {
namespace {

mie_hstu_attention_args hstu_arguments(Inputs& call, const Tensor& q, const Tensor& k, const Tensor& v,
                                       const Tensor& seq_offset_q, const Tensor& seq_offset_k, int64_t max_seqlen_q,
                                       int64_t max_seqlen_k, const OptionalTensor& rab, const OptionalTensor& mask,
                                       double alpha, double scale, bool causal, const OptionalTensor& num_context,
                                       const OptionalTensor& num_target, int64_t target_group_size) {
  mie_hstu_attention_args args;
  check(mie_hstu_attention_init(&args, sizeof args));
  args.q = call(q);
  args.k = call(k);
  args.v = call(v);
  args.seq_offset_q = call(seq_offset_q);
  args.seq_offset_k = call(seq_offset_k);
  args.max_seqlen_q = max_seqlen_q;
  args.max_seqlen_k = max_seqlen_k;
  args.rab = call(rab);
  args.mask = call(mask);
  args.alpha = alpha;
  args.scale = scale;
  args.causal = causal;
  args.num_context = call(num_context);
  args.num_target = call(num_target);
  args.target_group_size = target_group_size;
  return args;
}

Tensor hstu_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& seq_offset_q,
                      const Tensor& seq_offset_k, int64_t max_seqlen_q, int64_t max_seqlen_k, const OptionalTensor& rab,
                      const OptionalTensor& mask, double alpha, double scale, bool causal,
                      const OptionalTensor& num_context, const OptionalTensor& num_target, int64_t target_group_size) {
  auto call = MIE_CALL(hstu_attention);
  call.args = hstu_arguments(call, q, k, v, seq_offset_q, seq_offset_k, max_seqlen_q, max_seqlen_k, rab, mask, alpha,
                             scale, causal, num_context, num_target, target_group_size);
  return call.run<1>();
}

std::tuple<Tensor, Tensor, Tensor, Tensor> hstu_attention_backward(
    const Tensor& grad, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& seq_offset_q,
    const Tensor& seq_offset_k, int64_t max_seqlen_q, int64_t max_seqlen_k, const OptionalTensor& rab,
    const OptionalTensor& mask, double alpha, double scale, bool causal, const OptionalTensor& num_context,
    const OptionalTensor& num_target, int64_t target_group_size) {
  auto call = MIE_CALL(hstu_attention_backward);
  const auto forward = hstu_arguments(call, q, k, v, seq_offset_q, seq_offset_k, max_seqlen_q, max_seqlen_k, rab, mask,
                                      alpha, scale, causal, num_context, num_target, target_group_size);
  call.args.forward = &forward;
  call.args.grad = call(grad);
  return call.run<4>();
}

}  // namespace

MIE_REGISTER(hstu_attention,
             "(Tensor q, Tensor k, Tensor v, Tensor seq_offset_q, Tensor seq_offset_k, SymInt max_seqlen_q, "
             "SymInt max_seqlen_k, Tensor? rab=None, Tensor? mask=None, float alpha=1.0, float scale=0.0, "
             "bool causal=False, Tensor? num_context=None, Tensor? num_target=None, "
             "int target_group_size=1) -> Tensor")

MIE_REGISTER(hstu_attention_backward,
             "(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor seq_offset_q, Tensor seq_offset_k, "
             "SymInt max_seqlen_q, SymInt max_seqlen_k, Tensor? rab=None, Tensor? mask=None, float alpha=1.0, "
             "float scale=0.0, bool causal=False, Tensor? num_context=None, Tensor? num_target=None, "
             "int target_group_size=1) -> (Tensor, Tensor, Tensor, Tensor)")

}  // namespace mie_torch
