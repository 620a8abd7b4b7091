// Layer normalisation, plain and modulated.
#include <cmath>

#include "base/sequences.h"

using namespace standin;

namespace {

constexpr Entry kFirstVersion{"stock", kA2A3, Strides::kAny};
constexpr Entry kEntry{"stock", kA2A3And950, Strides::kAny};

void require_parameters(const Tensor& x, const Tensor& weight, const Tensor& bias, const Shape& shape, bool allow_f32) {
  require_dtype(x, {ACL_FLOAT, ACL_FLOAT16, ACL_BF16});
  const bool f32 = allow_f32 && (weight ? weight : bias).dtype == ACL_FLOAT;
  for (const Tensor& parameter : {weight, bias}) require_form(parameter, f32 ? ACL_FLOAT : x.dtype, shape);
}

/// Normalises rows of `width`, writes the statistics that are wanted, and returns the rows unrounded.
Row normalise(const Tensor& x, int64_t width, const Tensor& weight, const Tensor& bias, double epsilon,
              const Tensor& mean_out, const Tensor& rstd_out) {
  Row values = x.values(), means, inverse_deviations;
  const Row gain = weight ? weight.values() : Row(width, 1), offset = bias ? bias.values() : Row(width, 0);
  for (double* row = values.data(); row < values.data() + values.size(); row += width) {
    double sum = 0, squares = 0;
    for (int64_t i = 0; i < width; ++i) sum += row[i];
    const double mean = means.emplace_back(sum / width);
    for (int64_t i = 0; i < width; ++i) squares += (row[i] - mean) * (row[i] - mean);
    const double rstd = inverse_deviations.emplace_back(1 / std::sqrt(squares / width + epsilon));
    for (int64_t i = 0; i < width; ++i) row[i] = (row[i] - mean) * rstd * gain[i] + offset[i];
  }
  if (mean_out) mean_out.set_values(means);
  if (rstd_out) rstd_out.set_values(inverse_deviations);
  return values;
}

}  // namespace

ACLNN_OPERATOR(aclnnAdaLayerNormV2, kEntry, (In, x), (In, scale), (In, shift), (MaybeIn, weight), (MaybeIn, bias),
               (double, epsilon), (Out, out), (MaybeOut, meanOut), (MaybeOut, rstdOut)) {
  require(x.elements() > 0, "x must not be empty");
  const int64_t tokens = x.size(-2), width = x.size(-1);
  require_parameters(x, weight, bias, {width}, true);
  for (const Tensor& modulation : {scale, shift}) {
    require_form(modulation, x.dtype, with_tail(x, 2, modulation.rank() == x.rank() ? Shape{1, width} : Shape{width}));
  }
  require_form(out, x.dtype, x.shape);
  for (const Tensor& statistic : {meanOut, rstdOut}) require_form(statistic, x.dtype, with_tail(x, 1, {1}));
  return [=] {
    Row values = normalise(x, width, weight, bias, epsilon, meanOut, rstdOut);
    const Row scales = scale.values(), shifts = shift.values();
    for (size_t i = 0; i < values.size(); ++i) {
      const size_t source = i / (tokens * width) * width + i % width;
      values[i] = values[i] * (1 + scales[source]) + shifts[source];
    }
    out.set_values(values);
  };
}

ACLNN_OPERATOR(aclnnAdaLayerNorm, kFirstVersion, (In, x), (In, scale), (In, shift), (MaybeIn, weight), (MaybeIn, bias),
               (double, epsilon), (Out, out)) {
  require_parameters(x, weight, bias, {x.size(-1)}, false);
  return plan_aclnnAdaLayerNormV2(x, scale, shift, weight, bias, epsilon, out, {}, {});
}

ACLNN_OPERATOR(aclnnLayerNormWithImplMode, kEntry, (In, input), (MaybeInts, normalizedShape), (MaybeIn, weight),
               (MaybeIn, bias), (double, eps), (Out, out), (MaybeOut, meanOut), (MaybeOut, rstdOut),
               (int32_t, implMode)) {
  const Shape& axes = normalizedShape.values;
  require(!axes.empty() && with_tail(input, axes.size(), axes) == input.shape,
          "normalizedShape must be the input's trailing sizes");
  require_parameters(input, weight, bias, axes, implMode != 2);
  require(implMode == 0 || implMode == 1 || (implMode == 2 && input.dtype == ACL_FLOAT16), "no kernel for implMode");
  require_form(out, input.dtype, input.shape);
  int64_t width = 1;
  for (int64_t size : axes) width *= size;
  if (input.elements() == 0) {
    return [=] {
      if (meanOut) meanOut.set_values(Row(meanOut.elements(), 0));
      if (rstdOut) rstdOut.set_values(Row(rstdOut.elements(), NAN));
    };
  }
  for (const Tensor& statistic : {meanOut, rstdOut}) {
    require_form(statistic, input.dtype, with_tail(input, axes.size(), Shape(axes.size(), 1)));
  }
  return [=] { out.set_values(normalise(input, width, weight, bias, eps, meanOut, rstdOut)); };
}
