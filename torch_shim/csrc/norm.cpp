#include "call.h"

namespace mie_torch {
namespace {

template <size_t Count, class AdalnCall>
auto run_adaln(AdalnCall call, const Tensor& x, const Tensor& scale, const Tensor& shift, const OptionalTensor& weight,
               const OptionalTensor& bias, std::optional<double> epsilon) {
  call.args.x = call(x);
  call.args.scale = call(scale);
  call.args.shift = call(shift);
  call.args.weight = call(weight);
  call.args.bias = call(bias);
  call.args.epsilon = epsilon.value_or(call.args.epsilon);
  return call.template run<Count>();
}

Tensor adaln(const Tensor& x, const Tensor& scale, const Tensor& shift, const OptionalTensor& weight,
             const OptionalTensor& bias, std::optional<double> epsilon) {
  return run_adaln<1>(MIE_CALL(adaln), x, scale, shift, weight, bias, epsilon);
}

std::tuple<Tensor, Tensor, Tensor> adaln_v2(const Tensor& x, const Tensor& scale, const Tensor& shift,
                                            const OptionalTensor& weight, const OptionalTensor& bias,
                                            std::optional<double> epsilon) {
  return run_adaln<3>(MIE_CALL(adaln_v2), x, scale, shift, weight, bias, epsilon);
}

std::tuple<Tensor, Tensor, Tensor> layernorm(const Tensor& input, const Ints& normalized_shape,
                                             const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                                             int64_t impl_mode) {
  auto call = MIE_CALL(layernorm);
  call.args.input = call(input);
  set_list(call.args.normalized_shape, call.args.normalized_shape_count, normalized_shape);
  call.args.weight = call(weight);
  call.args.bias = call(bias);
  call.args.eps = eps;
  call.args.impl_mode = impl_mode;
  return call.run<3>();
}

}  // namespace

MIE_REGISTER(adaln,
             "(Tensor x, Tensor scale, Tensor shift, Tensor? weight=None, Tensor? bias=None, "
             "float? epsilon=1e-5) -> Tensor")

MIE_REGISTER(adaln_v2,
             "(Tensor x, Tensor scale, Tensor shift, Tensor? weight=None, Tensor? bias=None, "
             "float? epsilon=1e-5) -> (Tensor, Tensor, Tensor)")

MIE_REGISTER(layernorm,
             "(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None, "
             "float eps=1e-05, int impl_mode=0) -> (Tensor, Tensor, Tensor)")

}  // namespace mie_torch
