#include "call.h"

namespace mie_torch {
namespace {

std::tuple<Tensor, Tensor> sparse_block_estimate(const Tensor& query, const Tensor& key,
                                                 const OptionalInts& actual_seq_lengths,
                                                 const OptionalInts& actual_seq_lengths_kv,
                                                 const std::string& input_layout, int64_t stride, int64_t sparse_size,
                                                 int64_t num_heads, int64_t num_key_value_heads, double scale_value,
                                                 double threshold, bool causal, bool keep_sink, bool keep_recent,
                                                 double row_sparse) {
  auto call = MIE_CALL(sparse_block_estimate);
  call.args.query = call(query);
  call.args.key = call(key);
  set_list(call.args.actual_seq_lengths, call.args.actual_seq_lengths_count, actual_seq_lengths);
  set_list(call.args.actual_seq_lengths_kv, call.args.actual_seq_lengths_kv_count, actual_seq_lengths_kv);
  call.args.input_layout = call.layout("input_layout", input_layout);
  call.args.stride = stride;
  call.args.sparse_size = sparse_size;
  call.args.num_heads = num_heads;
  call.args.num_key_value_heads = num_key_value_heads;
  call.args.scale_value = scale_value;
  call.args.threshold = threshold;
  call.args.causal = causal;
  call.args.keep_sink = keep_sink;
  call.args.keep_recent = keep_recent;
  call.args.row_sparse = row_sparse;
  return call.run<2>();
}

}  // namespace

MIE_REGISTER(sparse_block_estimate,
             "(Tensor query, Tensor key, SymInt[]? actual_seq_lengths=None, "
             "SymInt[]? actual_seq_lengths_kv=None, str input_layout='BNSD', int stride=8, "
             "int sparse_size=128, int num_heads=1, int num_key_value_heads=1, float scale_value=1, "
             "float threshold=1, bool causal=True, bool keep_sink=True, bool keep_recent=True, "
             "float row_sparse=1) -> (Tensor, Tensor)")

}  // namespace mie_torch
