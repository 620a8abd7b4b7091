#include "call.h"

namespace mie_torch {
namespace {

std::tuple<Tensor, Tensor, Tensor> la_preprocess(const Tensor& query, const Tensor& key, const Tensor& value,
                                                 int64_t align_len) {
  auto call = MIE_CALL(la_preprocess);
  call.args.query = call(query);
  call.args.key = call(key);
  call.args.value = call(value);
  call.args.align_len = align_len;
  return call.run<3>();
}

}  // namespace

MIE_REGISTER(la_preprocess, "(Tensor query, Tensor key, Tensor value, int align_len=256) -> (Tensor, Tensor, Tensor)")

}  // namespace mie_torch
