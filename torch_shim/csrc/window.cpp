#include "call.h"

namespace mie_torch {
namespace {

Tensor sliding_window_attention(const Tensor& q, const Tensor& ori_block_table, const Tensor& ori_kv,
                                const Tensor& seqused_kv, const Tensor& sinks, int64_t win_size,
                                const OptionalTensor& /* mask: a constant table, which win_size implies */,
                                const Tensor& cu_seqlens_q) {
  auto call = MIE_CALL(sliding_window_attention);
  call.args.q = call(q);
  call.args.ori_block_table = call(ori_block_table);
  call.args.ori_kv = call(ori_kv);
  call.args.seqused_kv = call(seqused_kv);
  call.args.sinks = call(sinks);
  call.args.win_size = win_size;
  call.args.cu_seqlens_q = call(cu_seqlens_q);
  return call.run<1>();
}

Tensor sparse_window_attention(const Tensor& q, const Tensor& ori_block_table, const Tensor& ori_kv,
                               const Tensor& seqused_kv, const Tensor& sinks, int64_t win_size,
                               const Tensor& cu_seqlens_q, const Tensor& cmp_block_table, const Tensor& cmp_kv,
                               int64_t cmp_ratio, const OptionalTensor& cmp_sparse_indices,
                               std::optional<double> scale) {
  auto call = MIE_CALL(sparse_window_attention);
  call.args.q = call(q);
  call.args.ori_block_table = call(ori_block_table);
  call.args.ori_kv = call(ori_kv);
  call.args.seqused_kv = call(seqused_kv);
  call.args.sinks = call(sinks);
  call.args.win_size = win_size;
  call.args.cu_seqlens_q = call(cu_seqlens_q);
  call.args.cmp_block_table = call(cmp_block_table);
  call.args.cmp_kv = call(cmp_kv);
  call.args.cmp_ratio = cmp_ratio;
  call.args.cmp_sparse_indices = call(cmp_sparse_indices);
  call.args.has_scale = scale.has_value();
  call.args.scale = scale.value_or(0.0);
  return call.run<1>();
}

}  // namespace

MIE_REGISTER(sliding_window_attention,
             "(Tensor q, Tensor ori_block_table, Tensor ori_kv, Tensor seqused_kv, Tensor sinks, int win_size,"
             " Tensor? mask, Tensor cu_seqlens_q) -> Tensor")

MIE_REGISTER(sparse_window_attention,
             "(Tensor q, Tensor ori_block_table, Tensor ori_kv, Tensor seqused_kv, Tensor sinks, int win_size,"
             " Tensor cu_seqlens_q, Tensor cmp_block_table, Tensor cmp_kv, int cmp_ratio, "
             "Tensor? cmp_sparse_indices=None, float? scale=None) -> Tensor")

}  // namespace mie_torch
