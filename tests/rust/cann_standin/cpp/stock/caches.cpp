// RMS norm, RoPE, the latent cache's write and V4's compressor.
#include <bit>

#include "base/sequences.h"
#include "base/softmax.h"

using namespace standin;

namespace {

constexpr Entry kEntry{"stock", kA2A3And950};
constexpr Entry kAnyStrides{"stock", kA2A3And950, Strides::kAny};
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

ACLNN_OPERATOR(aclnnRotaryPositionEmbedding, kEntry, (In, x), (In, cos), (In, sin), (int64_t, mode), (Out, out)) {
  const int64_t size = x.size(-1);
  require((x.rank() == 3 || x.rank() == 4) && size < 896, "x has 3 or 4 axes, the last below 896");
  require(mode == 0 || mode == 1 || (mode == 3 && chip() == k950), "no kernel for this mode");
  require(cos.rank() == x.rank() && cos.size(-1) == size, "the tables have x's rank and last size");
  for (const Tensor& table : {cos, sin}) require_form(table, x.dtype, cos.shape);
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

// Rows that are not completed stay unwritten, and so do the two outputs for the gradient.
ACLNN_OPERATOR(aclnnCompressor, kCompressor, (In, x), (In, wkv), (In, wgate), (In, stateCacheRef), (In, ape),
               (MaybeIn, stateBlockTable), (MaybeIn, cuSeqlens), (MaybeIn, seqused), (MaybeIn, startPos),
               (int64_t, cmpRatio), (int64_t, coff), (int64_t, cacheMode), (int64_t, stateCacheStrideDim0),
               (bool, gradEnabled), (Out, cmpKv), (Out, softmaxScore), (Out, kv)) {
  const int64_t hidden = x.size(-1), width = wkv.size(0), size = width / coff, page = stateCacheRef.size(1);
  const int64_t batch = stateBlockTable.size(0), tokens = x.size(-2), r = cmpRatio;
  require_dtype(x, {ACL_FLOAT16, ACL_BF16});
  require(x.rank() == (cuSeqlens ? 2 : 3) && cacheMode == 1 && !gradEnabled, "this form is not modelled");
  require((size == 128 || size == 512) && hidden % 512 == 0 && hidden >= 1024 && hidden <= 10240, "no such kernel");
  require(r >= 2 && r <= 128 && page <= 1024, "cmpRatio or the page size is out of range");
  require(chip() == k950 || (std::has_single_bit<uint64_t>(r) && stateCacheRef.contiguous()), "no such kernel on A3");
  require(stateCacheStrideDim0 == stateCacheRef.strides[0], "stateCacheStrideDim0 is not the state's stride");
  for (const Tensor& weight : {wkv, wgate}) require_form(weight, x.dtype, {width, hidden});
  require_form(stateCacheRef, ACL_FLOAT, {stateCacheRef.size(0), page, 2 * width});
  require_form(ape, ACL_FLOAT, {r, width});
  require_form(stateBlockTable, ACL_INT32, {batch, stateBlockTable.size(1)});
  require_form(cuSeqlens, ACL_INT32, {batch + 1});
  for (const Tensor& each : {seqused, startPos}) require_form(each, ACL_INT32, {batch});
  require_form(cmpKv, x.dtype,
               cuSeqlens ? Shape{std::min(tokens, tokens / r + batch), size} : Shape{batch, ceil_div(tokens, r), size});
  for (const Tensor& saved : {softmaxScore, kv}) require_form(saved, ACL_FLOAT, with_tail(cmpKv, 1, {coff * r, size}));
  return [=] {
    for (int64_t b = 0, done = 0; b < batch; ++b) {
      const int64_t first = cuSeqlens ? cuSeqlens.integer({b}) : 0, start = startPos ? startPos.integer({b}) : 0;
      const Tensor own = cuSeqlens ? x.narrowed(first, cuSeqlens.integer({b + 1}) - first) : x[b];
      const auto block = [&](int64_t position) { return stateBlockTable.integer({b, position / page}); };
      std::vector<Row> fresh(seqused ? seqused.integer({b}) : own.size(0), Row(2 * width));
      const int64_t end = start + fresh.size();
      for (int64_t c = 0; c < width; ++c) {
        const Row kv_weight = wkv.row({c}), gate_weight = wgate.row({c});
        for (int64_t t = start; t < end; ++t) {
          const Row token = own.row({t - start});
          fresh[t - start][c] = dot(token, kv_weight);
          fresh[t - start][width + c] = dot(token, gate_weight) + ape.at({t % r, c});
        }
      }
      for (int64_t row = start / r; row < end / r; ++row, ++done) {
        std::vector<Softmax> channels(size, Softmax(1));
        for (int64_t t = std::max<int64_t>(row + 1 - coff, 0) * r; t < (row + 1) * r; ++t) {
          require(t >= start || block(t) != 0, "a state without a block is read");
          const Row member = t >= start ? fresh[t - start] : stateCacheRef.row({block(t), t % page});
          const int64_t part = t < row * r ? 0 : width - size;
          for (int64_t d = 0; d < size; ++d) channels[d].add(member[width + part + d], {member[part + d]});
        }
        const Tensor out = cuSeqlens ? cmpKv[done] : cmpKv[b][row - start / r];
        for (int64_t d = 0; d < size; ++d) out.set({d}, channels[d].mean()[0]);
      }
      for (int64_t t = start; t < end; ++t) {
        if (block(t) != 0) stateCacheRef.set_row({block(t), t % page}, fresh[t - start]);
      }
    }
  };
}
