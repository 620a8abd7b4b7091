// V4's compressor, which has had two prototypes.
#pragma once

#include <bit>

#include "base/sequences.h"
#include "base/softmax.h"

namespace standin {

/// Rows that are not completed stay unwritten.
inline Kernel compress(const Tensor& x, const Tensor& wkv, const Tensor& wgate, const Tensor& stateCacheRef,
                       const Tensor& ape, const Tensor& stateBlockTable, const Tensor& cuSeqlens, const Tensor& seqused,
                       const Tensor& startPos, int64_t cmpRatio, int64_t coff, int64_t cacheMode,
                       int64_t stateCacheStrideDim0, const Tensor& cmpKv) {
  const int64_t hidden = x.size(-1), width = wkv.size(0), size = width / coff, page = stateCacheRef.size(1);
  const int64_t batch = stateBlockTable.size(0), tokens = x.size(-2), r = cmpRatio;
  require_dtype(x, {ACL_FLOAT16, ACL_BF16});
  require(x.rank() == (cuSeqlens ? 2 : 3) && cacheMode == 1, "this form is not modelled");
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

}  // namespace standin
