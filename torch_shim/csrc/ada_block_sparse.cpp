#include "call.h"

namespace mie_torch {
namespace {

Tensor ada_block_sparse_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                  const Tensor& sparse_mask, const Tensor& sparse_count_table,
                                  const std::string& input_layout, int64_t sparse_size, int64_t num_heads,
                                  int64_t num_key_value_heads, double scale_value, bool causal, int64_t inner_precise,
                                  int64_t pre_tokens, int64_t next_tokens, const OptionalInts& actual_seq_lengths,
                                  const OptionalInts& actual_seq_lengths_kv) {
  auto call = MIE_CALL(ada_block_sparse_attention);
  call.args.query = call(query);
  call.args.key = call(key);
  call.args.value = call(value);
  call.args.sparse_mask = call(sparse_mask);
  call.args.sparse_count_table = call(sparse_count_table);
  call.args.input_layout = call.layout("input_layout", input_layout);
  call.args.sparse_size = sparse_size;
  call.args.num_heads = num_heads;
  call.args.num_key_value_heads = num_key_value_heads;
  call.args.scale_value = scale_value;
  call.args.causal = causal;
  call.args.inner_precise = inner_precise;
  call.args.pre_tokens = pre_tokens;
  call.args.next_tokens = next_tokens;
  set_list(call.args.actual_seq_lengths, call.args.actual_seq_lengths_count, actual_seq_lengths);
  set_list(call.args.actual_seq_lengths_kv, call.args.actual_seq_lengths_kv_count, actual_seq_lengths_kv);
  return call.run<1>();
}

}  // namespace

MIE_REGISTER(ada_block_sparse_attention,
             "(Tensor query, Tensor key, Tensor value, Tensor sparse_mask, Tensor sparse_count_table, "
             "str input_layout='BNSD', int sparse_size=128, int num_heads=1, int num_key_value_heads=1, "
             "float scale_value=1, bool causal=True, int inner_precise=1, int pre_tokens=214748647, "
             "int next_tokens=0, SymInt[]? actual_seq_lengths=None, "
             "SymInt[]? actual_seq_lengths_kv=None) -> Tensor")

}  // namespace mie_torch
