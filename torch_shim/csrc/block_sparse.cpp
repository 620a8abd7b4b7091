#include "call.h"

namespace mie_torch {
namespace {

std::tuple<Tensor, Tensor> block_sparse_attention(
    const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& block_sparse_mask,
    const Ints& block_shape, const std::string& q_input_layout, const std::string& kv_input_layout,
    int64_t num_key_value_heads, double scale_value, int64_t inner_precise, const OptionalInts& actual_seq_lengths,
    const OptionalInts& actual_seq_lengths_kv, int64_t softmax_lse_flag, const OptionalTensor& q_dequant_scale,
    const OptionalTensor& k_dequant_scale, const OptionalTensor& v_dequant_scale) {
  auto call = MIE_CALL(block_sparse_attention);
  call.args.query = call(query);
  call.args.key = call(key);
  call.args.value = call(value);
  call.args.block_sparse_mask = call(block_sparse_mask);
  set_list(call.args.block_shape, call.args.block_shape_count, block_shape);
  call.args.q_input_layout = call.layout("q_input_layout", q_input_layout);
  call.args.kv_input_layout = call.layout("kv_input_layout", kv_input_layout);
  call.args.num_key_value_heads = num_key_value_heads;
  call.args.scale_value = scale_value;
  call.args.inner_precise = inner_precise;
  set_list(call.args.actual_seq_lengths, call.args.actual_seq_lengths_count, actual_seq_lengths);
  set_list(call.args.actual_seq_lengths_kv, call.args.actual_seq_lengths_kv_count, actual_seq_lengths_kv);
  call.args.softmax_lse_flag = softmax_lse_flag;
  call.args.q_dequant_scale = call(q_dequant_scale);
  call.args.k_dequant_scale = call(k_dequant_scale);
  call.args.v_dequant_scale = call(v_dequant_scale);
  return call.run<2>();
}

}  // namespace

MIE_REGISTER(block_sparse_attention,
             "(Tensor query, Tensor key, Tensor value, Tensor? block_sparse_mask=None, "
             "int[] block_shape=[128,128], str q_input_layout='BNSD', str kv_input_layout='BNSD', "
             "int num_key_value_heads=1, float scale_value=1.0, int inner_precise=0, "
             "SymInt[]? actual_seq_lengths=None, SymInt[]? actual_seq_lengths_kv=None, int softmax_lse_flag=0,"
             " Tensor? q_dequant_scale=None, Tensor? k_dequant_scale=None, "
             "Tensor? v_dequant_scale=None) -> (Tensor, Tensor)")

}  // namespace mie_torch
