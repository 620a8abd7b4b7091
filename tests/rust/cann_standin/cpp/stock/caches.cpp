// RMS norm, RoPE, the latent cache's write and V4's compressor.
#include "base/compressor.h"
#include "base/sequences.h"
#include "base/softmax.h"

using namespace standin;

namespace {

constexpr Entry kEntry{"stock", kA2A3And950};
constexpr Entry kAnyStrides{"stock", kA2A3And950, Strides::kAny};
constexpr Entry kTilesLate{.package = "stock", .chips = kA2A3And950, .tiles_late = true};
constexpr Entry kCompressor{"stock", kA3 | k950, Strides::kPaddedPages};

/// Normalises `gain.size()` values in place, and gives the factor.
double normalise(double* row, const Row& gain, double epsilon) {
  const Row values(row, row + gain.size());
  const double rstd = 1 / std::sqrt(dot(values, values) / gain.size() + epsilon);
  for (size_t i = 0; i < gain.size(); ++i) row[i] *= rstd * gain[i];
  return rstd;
}

/// Modes 0, 1 and 3: halves, neighbours, and neighbours that become halves.
void turn(double* row, const double* cos, const double* sin, int64_t size, int64_t mode) {
  const Row x(row, row + size);
  for (int64_t k = 0; k < size / 2; ++k) {
    const int64_t from = mode == 0 ? k : 2 * k, to = mode == 1 ? 2 * k : k;
    const int64_t from_next = from + (mode == 0 ? size / 2 : 1), to_next = to + (mode == 1 ? 1 : size / 2);
    row[to] = x[from] * cos[to] - x[from_next] * sin[to];
    row[to_next] = x[from_next] * cos[to_next] + x[from] * sin[to_next];
  }
}

/// The tables that A2 and A3 can broadcast.
void require_pattern(const Shape& x, const Shape& table, int64_t mode) {
  const auto varying = std::count_if(table.begin(), table.end() - 1, [](int64_t size) { return size > 1; });
  require(mode == 0 || varying <= 1, "interleaved tables vary along one leading axis at most");
  const bool by_token = x.size() == 4 && varying == 1 && table[2] > 1 && x[0] > 1 && x[1] > 1;
  require(mode != 0 || !by_token || x[0] * x[1] <= 8 * x[2], "B * N must be at most 8 * S");
}

}  // namespace

ACLNN_OPERATOR(aclnnRmsNorm, kAnyStrides, (In, x), (In, gamma), (double, epsilon), (Out, y), (Out, rstd)) {
  require_dtype(x, {ACL_FLOAT, ACL_FLOAT16, ACL_BF16});
  require_dtype(gamma, {x.dtype, ACL_FLOAT});
  require(x.elements() > 0 && with_tail(x, gamma.rank(), gamma.shape) == x.shape, "gamma must have x's trailing sizes");
  require_form(y, x.dtype, x.shape);
  require_form(rstd, ACL_FLOAT, with_tail(x, gamma.rank(), Shape(gamma.rank(), 1)));
  return [=] {
    Row values = x.values(), gain = gamma.values(), factors;
    for (size_t at = 0; at < values.size(); at += gain.size()) factors.push_back(normalise(&values[at], gain, epsilon));
    y.set_values(values);
    rstd.set_values(factors);
  };
}

ACLNN_OPERATOR(aclnnRotaryPositionEmbedding, kTilesLate, (In, x), (In, cos), (In, sin), (int64_t, mode), (Out, out)) {
  const int64_t size = x.size(-1);
  require((x.rank() == 3 || x.rank() == 4) && size < 896, "x has 3 or 4 axes, the last below 896");
  require(mode == 0 || mode == 1 || (mode == 3 && chip() == k950), "no kernel for this mode");
  require(cos.rank() == x.rank() && cos.size(-1) == size, "the tables have x's rank and last size");
  for (const Tensor& table : {cos, sin}) require_form(table, x.dtype, cos.shape);
  if (chip() != k950) require_pattern(x.shape, cos.shape, mode);
  require_form(out, x.dtype, x.shape);
  return [=] {
    Row values = x.values(), cosines = cos.broadcast(x.shape).values(), sines = sin.broadcast(x.shape).values();
    for (size_t at = 0; at < values.size(); at += size) turn(&values[at], &cosines[at], &sines[at], size, mode);
    out.set_values(values);
  };
}

// Without isOutputKv, the two outputs stay unwritten.
ACLNN_OPERATOR(aclnnKvRmsNormRopeCache, kEntry, (In, kv), (In, gamma), (In, cos), (In, sin), (In, index),
               (In, kCacheRef), (In, ckvCacheRef), (MaybeIn, kScale), (MaybeIn, cScale), (MaybeIn, kOffset),
               (MaybeIn, cOffset), (double, epsilon), (Text, cacheMode), (bool, isOutputKv), (Out, kRopeOut),
               (Out, cKvOut)) {
  const int64_t tokens = kv.size(0), page = kCacheRef.size(1);
  require_absent({kScale, cScale, kOffset, cOffset});
  require(cacheMode == "PA" && !isOutputKv && page % 16 == 0, "only plain pages of a multiple of 16 are modelled");
  require_dtype(kv, {ACL_FLOAT16, ACL_BF16});
  require_form(kv, kv.dtype, {tokens, 1, 1, 576});
  require_form(gamma, kv.dtype, {512});
  for (const Tensor& part : {Tensor(cos), Tensor(sin), Tensor(kRopeOut)})
    require_form(part, kv.dtype, {tokens, 1, 1, 64});
  require_form(cKvOut, kv.dtype, {tokens, 1, 1, 512});
  require_form(index, ACL_INT64, {tokens});
  require_form(kCacheRef, kv.dtype, {kCacheRef.size(0), page, 1, 64});
  require_form(ckvCacheRef, kv.dtype, with_tail(kCacheRef, 1, {512}));
  return [=] {
    for (int64_t t = 0; t < tokens; ++t) {
      const int64_t slot = index.integer({t});
      if (slot == -1) continue;
      Row row = kv.row({t, 0, 0});
      normalise(row.data(), gamma.values(), epsilon);
      turn(&row[512], cos.row({t, 0, 0}).data(), sin.row({t, 0, 0}).data(), 64, 3);
      ckvCacheRef.set_row({slot / page, slot % page, 0}, Row(row.begin(), row.begin() + 512));
      kCacheRef.set_row({slot / page, slot % page, 0}, Row(row.begin() + 512, row.end()));
    }
  };
}

// The two outputs for the gradient stay unwritten.
ACLNN_OPERATOR(aclnnCompressor, kCompressor, (In, x), (In, wkv), (In, wgate), (In, stateCacheRef), (In, ape),
               (MaybeIn, stateBlockTable), (MaybeIn, cuSeqlens), (MaybeIn, seqused), (MaybeIn, startPos),
               (int64_t, cmpRatio), (int64_t, coff), (int64_t, cacheMode), (int64_t, stateCacheStrideDim0),
               (bool, gradEnabled), (Out, cmpKv), (Out, softmaxScore), (Out, kv)) {
  require(!gradEnabled, "the outputs for the gradient are not modelled");
  for (const Tensor& saved : {softmaxScore, kv})
    require_form(saved, ACL_FLOAT, with_tail(cmpKv, 1, {coff * cmpRatio, cmpKv.size(-1)}));
  return compress(x, wkv, wgate, stateCacheRef, ape, stateBlockTable, cuSeqlens, seqused, startPos, cmpRatio, coff,
                  cacheMode, stateCacheStrideDim0, cmpKv);
}
