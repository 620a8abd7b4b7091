// What MindIE-LLM's server calls: V3.2's fused projections, and the sampler's filter.
#include "base/entry.h"
#include "base/softmax.h"

using namespace standin;

namespace {

constexpr Entry kMla{"stock", kA2A3};
constexpr Entry kFilter{"stock", kA2A3And950};
constexpr int64_t kLatent = 512, kRope = 64, kRank = 1536, kHead = 128, kPage = 128;

double rounded(aclDataType dtype, double value) {
  uint8_t bytes[8];
  store(dtype, bytes, value);
  return load(dtype, bytes);
}

double code(double value) { return std::nearbyint(std::clamp(rounded(ACL_FLOAT16, value), -128.0, 127.0)); }

Row part(const Row& row, int64_t start, int64_t count) { return Row(row.begin() + start, row.begin() + start + count); }

/// The kernel has an epsilon of its own.
Row normalised(Row row, const Row& gamma) {
  const double factor = 1 / std::sqrt(dot(row, row) / row.size() + 1e-6);
  for (size_t i = 0; i < row.size(); ++i) row[i] *= factor * gamma[i];
  return row;
}

Row turned(const Row& row, const Row& cos, const Row& sin) {
  Row out(kRope);
  for (int64_t i = 0; i < kRope; ++i) out[i] = row[i] * cos[i] + (i < 32 ? -row[i + 32] : row[i - 32]) * sin[i];
  return out;
}

struct Projection {
  Tensor gamma, beta, scale, offset, weight, descale, bias;

  void check(aclDataType dtype, int64_t rows, int64_t columns) const {
    for (const Tensor& vector : {gamma, beta}) require_form(vector, dtype, {columns});
    require_form(scale, dtype, {1});
    require_form(offset, ACL_INT8, {1});
    require_form(weight, ACL_INT8, {1, columns / 32, rows, 32});
    require_form(descale, dtype == ACL_BF16 ? ACL_FLOAT : ACL_INT64, {rows});
    require_form(bias, ACL_INT32, {rows});
  }

  Row operator()(const Row& input, bool per_token) const {
    Row y = normalised(input, gamma.values()), shift = beta.values(), out(descale.size(0));
    double largest = 0;
    for (size_t i = 0; i < y.size(); ++i) largest = std::max(largest, std::abs(y[i] += shift[i]));
    const double step = per_token ? largest / 127 : scale.at({0}), zero = per_token ? 0 : offset.at({0});
    for (double& value : y) value = code(value / step + zero);
    const auto* bytes = reinterpret_cast<const int8_t*>(weight.region.host());
    for (int64_t row = 0, rows = out.size(); row < rows; ++row) {
      double sum = per_token ? 0 : bias.at({row});
      for (size_t i = 0; i < y.size(); ++i) sum += y[i] * bytes[(i / 32 * rows + row) * 32 + i % 32];
      // An int64 has the f32 in its low bits.
      const double factor = load(ACL_FLOAT, descale.region.host() + row * element_size(descale.dtype));
      out[row] = rounded(gamma.dtype, sum * factor * (per_token ? step : 1));
    }
    return out;
  }
};

Shape cache_shape(int64_t blocks, int64_t width, aclDataType dtype, bool is_nz) {
  const int64_t together = 32 / element_size(dtype);
  return is_nz ? Shape{blocks, width / together, kPage, together} : Shape{blocks, kPage, 1, width};
}

void write_row(const Tensor& cache, int64_t slot, const Row& row, bool is_nz) {
  if (!is_nz) return cache.set_row({slot / kPage, slot % kPage, 0}, row);
  for (int64_t group = 0, together = cache.size(3); group < cache.size(1); ++group)
    cache.set_row({slot / kPage, group, slot % kPage}, part(row, group * together, together));
}

}  // namespace

// It needs all its tensors in every mode.
ACLNN_OPERATOR(aclnnMlaPreprocess, kMla, (In, input), (In, gamma0), (In, beta0), (In, quantScale0), (In, quantOffset0),
               (Fractal, wdqkv), (In, descale0), (In, bias0), (In, gamma1), (In, beta1), (In, quantScale1),
               (In, quantOffset1), (Fractal, wuq), (In, descale1), (In, bias1), (In, gamma2), (In, cos), (In, sin),
               (In, wuk), (In, kvCache), (In, kvCacheRope), (In, slotMapping), (In, ctkvScale), (In, qNopeScale),
               (int64_t, wdqDim), (int64_t, qRopeDim), (int64_t, kRopeDim), (double, epsilon), (int64_t, qRotaryCoeff),
               (int64_t, kRotaryCoeff), (bool, transposeWdq), (bool, transposeWuq), (bool, transposeWuk),
               (int64_t, cacheMode), (int64_t, quantMode), (bool, doRmsNorm), (int64_t, wdkvSplitCount), (Out, qOut),
               (In, kvCacheOut), (Out, qRopeOut), (In, krCacheOut)) {
  const int64_t tokens = input.size(0), hidden = input.size(1), heads = wuk.size(0);
  const aclDataType dtype = input.dtype, stored = cacheMode == 2 ? ACL_INT8 : dtype;
  require_dtype(input, {ACL_FLOAT16, ACL_BF16});
  require(input.rank() == 2 && tokens >= 1 && tokens <= 256, "input has 1 to 256 tokens");
  require(hidden % 256 == 0 && hidden >= 2048 && hidden <= 10240, "no kernel for this hidden size");
  require(heads >= 8 && 128 % heads == 0, "no kernel for this head count");
  require(cacheMode >= 1 && cacheMode <= 3 && (quantMode == 0 || quantMode == 1), "this mode is not modelled");
  require(wdqDim == 0 && qRopeDim == 0 && kRopeDim == 0 && qRotaryCoeff == 2 && kRotaryCoeff == 2 && transposeWdq &&
              transposeWuq && transposeWuk && doRmsNorm && wdkvSplitCount == 1,
          "only the attributes that MindIE-LLM passes are modelled");
  const Projection down{gamma0, beta0, quantScale0, quantOffset0, wdqkv, descale0, bias0};
  const Projection up{gamma1, beta1, quantScale1, quantOffset1, wuq, descale1, bias1};
  down.check(dtype, kLatent + kRope + kRank, hidden);
  up.check(dtype, heads * (kHead + kRope), kRank);
  require_form(gamma2, dtype, {kLatent});
  for (const Tensor& table : {cos, sin}) require_form(table, dtype, {tokens, kRope});
  require_form(wuk, dtype, {heads, kHead, kLatent});
  for (const Tensor& cache : {kvCache, kvCacheOut})
    require_form(cache, stored, cache_shape(kvCache.size(0), kLatent, stored, cacheMode != 1));
  for (const Tensor& cache : {kvCacheRope, krCacheOut})
    require_form(cache, dtype, cache_shape(kvCache.size(0), kRope, dtype, cacheMode != 1));
  require_form(slotMapping, ACL_INT32, {tokens});
  require_form(ctkvScale, dtype, {1});
  require_form(qNopeScale, dtype, {heads});
  require_form(qOut, stored, {tokens, heads, kLatent});
  require_form(qRopeOut, dtype, {tokens, heads, kRope});
  return [=] {
    for (int64_t t = 0; t < tokens; ++t) {
      const Row low = down(input.row({t}), quantMode == 1), q = up(part(low, kLatent + kRope, kRank), quantMode == 1);
      const auto rope = [&](const Row& row) { return turned(row, cos.row({t}), sin.row({t})); };
      if (const int64_t slot = slotMapping.integer({t}); slot != -1) {
        Row latent = normalised(part(low, 0, kLatent), gamma2.values());
        for (double& value : latent) value = cacheMode == 2 ? code(value / ctkvScale.at({0})) : value;
        write_row(kvCacheOut, slot, latent, cacheMode != 1);
        write_row(krCacheOut, slot, rope(part(low, kLatent, kRope)), cacheMode != 1);
      }
      for (int64_t n = 0; n < heads; ++n) {
        Row absorbed(kLatent);
        for (int64_t d = 0; d < kHead; ++d) {
          const Row row = wuk.row({n, d});
          for (int64_t i = 0; i < kLatent; ++i) absorbed[i] += q[n * (kHead + kRope) + d] * row[i];
        }
        for (double& value : absorbed) value = cacheMode == 2 ? code(value * qNopeScale.at({n})) : value;
        qOut.set_row({t, n}, absorbed);
        qRopeOut.set_row({t, n}, rope(part(q, n * (kHead + kRope) + kHead, kRope)));
      }
    }
  };
}

ACLNN_OPERATOR(aclnnApplyTopKTopP, kFilter, (In, logits), (MaybeIn, p), (MaybeIn, k), (Out, out)) {
  const int64_t rows = logits.size(0), size = logits.size(1);
  require_dtype(logits, {ACL_FLOAT, ACL_FLOAT16, ACL_BF16});
  require(logits.rank() == 2 && (p || k), "logits has two axes, and p or k is given");
  require_form(p, logits.dtype, {rows});
  require_form(k, ACL_INT32, {rows});
  require_form(out, logits.dtype, logits.shape);
  return [=] {
    for (int64_t b = 0; b < rows; ++b) {
      Row row = logits.row({b});
      Shape order(size);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, {}, [&](int64_t at) { return row[at]; });
      const int64_t count = k ? k.integer({b}) : 0;
      const double least = row[order[count > 0 && count < size ? size - count : 0]], largest = row[order.back()];
      double total = 0, sum = 0;
      for (double& value : row) total += std::exp((value = value < least ? -INFINITY : value) - largest);
      for (int64_t rank = 0; p && rank + 1 < size; ++rank) {
        if ((sum += std::exp(row[order[rank]] - largest)) <= (1 - p.at({b})) * total) row[order[rank]] = -INFINITY;
      }
      out.set_row({b}, row);
    }
  };
}
