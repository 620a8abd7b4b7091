#include "call.h"

namespace mie_torch {
namespace {

Tensor npu_lightning_indexer(const Tensor& query, const Tensor& key, const Tensor& weights,
                             const OptionalTensor& actual_seq_lengths_query,
                             const OptionalTensor& actual_seq_lengths_key, const OptionalTensor& block_table,
                             const std::string& layout_query, const std::string& layout_key, int64_t selected_count,
                             int64_t sparse_mode) {
  auto call = MIE_CALL(npu_lightning_indexer);
  call.args.query = call(query);
  call.args.key = call(key);
  call.args.weights = call(weights);
  call.args.actual_seq_lengths_query = call(actual_seq_lengths_query);
  call.args.actual_seq_lengths_key = call(actual_seq_lengths_key);
  call.args.block_table = call(block_table);
  call.args.layout_query = call.layout("layout_query", layout_query);
  call.args.layout_key = call.layout("layout_key", layout_key);
  call.args.selected_count = selected_count;
  call.args.sparse_mode = sparse_mode;
  return call.run<1>();
}

std::tuple<Tensor, Tensor> lightning_indexer(const Tensor& query, const Tensor& key, const Tensor& weights,
                                             const OptionalTensor& actual_seq_lengths_query,
                                             const OptionalTensor& actual_seq_lengths_key,
                                             const OptionalTensor& block_table, const std::string& layout_query,
                                             const std::string& layout_key, int64_t sparse_count, int64_t sparse_mode,
                                             int64_t pre_tokens, int64_t next_tokens, int64_t cmp_ratio,
                                             bool return_value, const OptionalTensor& cmp_residual) {
  auto call = MIE_CALL(lightning_indexer);
  call.args.query = call(query);
  call.args.key = call(key);
  call.args.weights = call(weights);
  call.args.actual_seq_lengths_query = call(actual_seq_lengths_query);
  call.args.actual_seq_lengths_key = call(actual_seq_lengths_key);
  call.args.block_table = call(block_table);
  call.args.layout_query = call.layout("layout_query", layout_query);
  call.args.layout_key = call.layout("layout_key", layout_key);
  call.args.sparse_count = sparse_count;
  call.args.sparse_mode = sparse_mode;
  call.args.pre_tokens = pre_tokens;
  call.args.next_tokens = next_tokens;
  call.args.cmp_ratio = cmp_ratio;
  call.args.return_value = return_value;
  call.args.cmp_residual = call(cmp_residual);
  return call.run<2>();
}

}  // namespace

MIE_REGISTER(npu_lightning_indexer,
             "(Tensor query, Tensor key, Tensor weights, *, Tensor? actual_seq_lengths_query=None, "
             "Tensor? actual_seq_lengths_key=None, Tensor? block_table=None, str layout_query='BSND', "
             "str layout_key='PA_BSND', int selected_count=2048, int sparse_mode=3) -> Tensor")

MIE_REGISTER(lightning_indexer,
             "(Tensor query, Tensor key, Tensor weights, Tensor? actual_seq_lengths_query=None, "
             "Tensor? actual_seq_lengths_key=None, Tensor? block_table=None, str layout_query='BSND', "
             "str layout_key='BSND', int sparse_count=2048, int sparse_mode=3, int pre_tokens=" MIE_MAX
             ", "
             "int next_tokens=" MIE_MAX
             ", int cmp_ratio=1, bool return_value=True, "
             "Tensor? cmp_residual=None) -> (Tensor, Tensor)")

}  // namespace mie_torch
