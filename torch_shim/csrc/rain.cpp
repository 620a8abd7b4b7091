#include "call.h"

namespace mie_torch {
namespace {

std::tuple<Tensor, Tensor> rainfusionattention(const Tensor& query, const Tensor& key, const Tensor& value,
                                               const Tensor& select_idx, const Tensor& select_num_idx,
                                               const Ints& blockshape, const OptionalTensor& attn_mask,
                                               const OptionalInts& actual_seq_qlen,
                                               const OptionalInts& actual_seq_kvlen, const OptionalTensor& block_table,
                                               const std::string& q_input_layout, const std::string& kv_input_layout,
                                               int64_t head_num, int64_t mask_type, double scale, int64_t inner_precise,
                                               int64_t block_size) {
  auto call = MIE_CALL(rainfusionattention);
  call.args.query = call(query);
  call.args.key = call(key);
  call.args.value = call(value);
  call.args.select_idx = call(select_idx);
  call.args.select_num_idx = call(select_num_idx);
  set_list(call.args.blockshape, call.args.blockshape_count, blockshape);
  call.args.attn_mask = call(attn_mask);
  set_list(call.args.actual_seq_qlen, call.args.actual_seq_qlen_count, actual_seq_qlen);
  set_list(call.args.actual_seq_kvlen, call.args.actual_seq_kvlen_count, actual_seq_kvlen);
  call.args.block_table = call(block_table);
  call.args.q_input_layout = call.layout("q_input_layout", q_input_layout);
  call.args.kv_input_layout = call.layout("kv_input_layout", kv_input_layout);
  call.args.head_num = head_num;
  call.args.mask_type = mask_type;
  call.args.scale = scale;
  call.args.inner_precise = inner_precise;
  call.args.block_size = block_size;
  return call.run<2>();
}

}  // namespace

MIE_REGISTER(rainfusionattention,
             "(Tensor query, Tensor key, Tensor value, Tensor select_idx, Tensor select_num_idx, "
             "int[] blockshape, Tensor? attn_mask=None, SymInt[]? actual_seq_qlen=None, "
             "SymInt[]? actual_seq_kvlen=None, Tensor? block_table=None, str q_input_layout='TND', "
             "str kv_input_layout='TND', int head_num=1, int mask_type=0, float scale=1.0, "
             "int inner_precise=1, int block_size=0) -> (Tensor, Tensor)")

}  // namespace mie_torch
