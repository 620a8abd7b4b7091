#include "call.h"

namespace mie_torch {
namespace {

std::tuple<Tensor, Tensor, Tensor> lightning_indexer_grad(const Tensor& query, const Tensor& key, const Tensor& dy,
                                                          const Tensor& sparse_indices, const Tensor& weights,
                                                          const OptionalTensor& actual_seq_lengths_query,
                                                          const OptionalTensor& actual_seq_lengths_key,
                                                          const std::string& layout, int64_t sparse_mode,
                                                          int64_t pre_tokens, int64_t next_tokens, int64_t cmp_ratio) {
  auto call = MIE_CALL(lightning_indexer_grad);
  call.args.query = call(query);
  call.args.key = call(key);
  call.args.dy = call(dy);
  call.args.sparse_indices = call(sparse_indices);
  call.args.weights = call(weights);
  call.args.actual_seq_lengths_query = call(actual_seq_lengths_query);
  call.args.actual_seq_lengths_key = call(actual_seq_lengths_key);
  call.args.layout = call.layout("layout", layout);
  call.args.sparse_mode = sparse_mode;
  call.args.pre_tokens = pre_tokens;
  call.args.next_tokens = next_tokens;
  call.args.cmp_ratio = cmp_ratio;
  return call.run<3>();
}

}  // namespace

MIE_REGISTER(lightning_indexer_grad,
             "(Tensor query, Tensor key, Tensor dy, Tensor sparse_indices, Tensor weights, "
             "Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None, str layout='BSND', "
             "int sparse_mode=3, int pre_tokens=" MIE_MAX ", int next_tokens=" MIE_MAX
             ", int cmp_ratio=1) -> (Tensor, Tensor,"
             " Tensor)")

}  // namespace mie_torch
