#include "call.h"

namespace mie_torch {
namespace {

std::tuple<Tensor, Tensor> la(const Tensor& query, const Tensor& key, const Tensor& value,
                              const OptionalTensor& atten_mask, const OptionalTensor& alibi_mask,
                              const OptionalTensor& drop_mask, double scale_value, int64_t head_num,
                              const std::string& input_layout, double keep_prob, int64_t pre_tokens,
                              int64_t next_tokens, bool is_high_precision) {
  auto call = MIE_CALL(la);
  call.args.query = call(query);
  call.args.key = call(key);
  call.args.value = call(value);
  call.args.atten_mask = call(atten_mask);
  call.args.alibi_mask = call(alibi_mask);
  call.args.drop_mask = call(drop_mask);
  call.args.scale_value = scale_value;
  call.args.head_num = head_num;
  call.args.input_layout = call.layout("input_layout", input_layout);
  call.args.keep_prob = keep_prob;
  call.args.pre_tokens = pre_tokens;
  call.args.next_tokens = next_tokens;
  call.args.is_high_precision = is_high_precision;
  return call.run<2>();
}

}  // namespace

MIE_REGISTER(la,
             "(Tensor query, Tensor key, Tensor value, Tensor? atten_mask=None, Tensor? alibi_mask=None, "
             "Tensor? drop_mask=None, float scale_value=1.0, int head_num=2, str input_layout='BNSD', "
             "float keep_prob=1.0, SymInt pre_tokens=2147483647, int next_tokens=1, "
             "bool is_highPrecision=True) -> (Tensor, Tensor)")

}  // namespace mie_torch
