#include "call.h"

namespace mie_torch {
namespace {

std::tuple<Tensor, Tensor, Tensor> npu_sparse_flash_attention(
    const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& sparse_indices, double scale_value,
    const OptionalTensor& block_table, const OptionalTensor& actual_seq_lengths_query,
    const OptionalTensor& actual_seq_lengths_kv, const OptionalTensor& query_rope, const OptionalTensor& key_rope,
    int64_t sparse_block_size, const std::string& layout_query, const std::string& layout_kv, int64_t sparse_mode,
    int64_t pre_tokens, int64_t next_tokens, int64_t attention_mode, bool return_softmax_lse,
    const OptionalTensor& sinks) {
  auto call = MIE_CALL(npu_sparse_flash_attention);
  call.args.query = call(query);
  call.args.key = call(key);
  call.args.value = call(value);
  call.args.sparse_indices = call(sparse_indices);
  call.args.scale_value = scale_value;
  call.args.block_table = call(block_table);
  call.args.actual_seq_lengths_query = call(actual_seq_lengths_query);
  call.args.actual_seq_lengths_kv = call(actual_seq_lengths_kv);
  call.args.query_rope = call(query_rope);
  call.args.key_rope = call(key_rope);
  call.args.sparse_block_size = sparse_block_size;
  call.args.layout_query = call.layout("layout_query", layout_query);
  call.args.layout_kv = call.layout("layout_kv", layout_kv);
  call.args.sparse_mode = sparse_mode;
  call.args.pre_tokens = pre_tokens;
  call.args.next_tokens = next_tokens;
  call.args.attention_mode = attention_mode;
  call.args.return_softmax_lse = return_softmax_lse;
  call.args.sinks = call(sinks);
  return call.run<3>();
}

}  // namespace

MIE_REGISTER(npu_sparse_flash_attention,
             "(Tensor query, Tensor key, Tensor value, Tensor sparse_indices, float scale_value, *, "
             "Tensor? block_table=None, Tensor? actual_seq_lengths_query=None, "
             "Tensor? actual_seq_lengths_kv=None, Tensor? query_rope=None, Tensor? key_rope=None, "
             "int sparse_block_size=1, str layout_query='BSND', str layout_kv='BSND', int sparse_mode=3, "
             "int pre_tokens=" MIE_MAX ", int next_tokens=" MIE_MAX
             ", int attention_mode=0, bool return_softmax_lse=False, "
             "Tensor? sinks=None) -> (Tensor, Tensor, Tensor)")

}  // namespace mie_torch
