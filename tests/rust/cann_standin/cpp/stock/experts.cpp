// What surrounds the experts' products: sorting the picks, the gated activations, and the weighted sum.
#include <algorithm>
#include <cmath>
#include <limits>

#include "base/entry.h"

using namespace standin;

namespace {

constexpr Entry kEntry{"stock", kA2A3And950};

void require_rows(const Tensor& x) {
  require_dtype(x, {ACL_BF16, ACL_FLOAT16, ACL_FLOAT});
  require(x.rank() == 2 && x.elements() > 0, "the rows must be a matrix that is not empty");
}

}  // namespace

// Without quantisation expandedScaleOut is left unwritten. An id outside the range is a fault here, since the place
// that the real kernel gives it is one that the weighted sum does not take.
ACLNN_OPERATOR(aclnnMoeInitRoutingV3, kEntry, (In, x), (In, expertIdx), (MaybeIn, scale), (MaybeIn, offset),
               (int64_t, activeNum), (int64_t, expertCapacity), (int64_t, expertNum), (int64_t, dropPadMode),
               (int64_t, expertTokensNumType), (bool, expertTokensNumFlag), (int64_t, quantMode),
               (MaybeInts, activeExpertRange), (int64_t, rowIdxType), (Out, expandedXOut), (Out, expandedRowIdxOut),
               (Out, expertTokensOut), (Out, expandedScaleOut)) {
  require_rows(x);
  require_absent({scale, offset});
  const int64_t picks = expertIdx.size(1), rows = x.size(0) * picks;
  require_form(expertIdx, ACL_INT32, {x.size(0), picks});
  require(picks > 0 && picks <= expertNum, "there must be picks, and no more than experts");
  require(
      activeNum == rows && expertCapacity == 0 && dropPadMode == 0 && activeExpertRange.values == Shape{0, expertNum},
      "dropping picks is not modelled");
  require(expertTokensNumType == 1 && expertTokensNumFlag && quantMode == -1 && rowIdxType == 0,
          "only counts and gathering places, without quantisation, are modelled");
  require_form(expandedXOut, x.dtype, {rows, x.size(1)});
  require_form(expandedRowIdxOut, ACL_INT32, {rows});
  require_form(expertTokensOut, ACL_INT64, {expertNum});
  require_form(expandedScaleOut, ACL_FLOAT, {rows});
  return [=] {
    const Row ids = expertIdx.values();
    int64_t place = 0;
    for (int64_t expert = 0; expert < expertNum; ++expert) {
      expertTokensOut.set({expert}, std::ranges::count(ids, expert));
      for (int64_t pick = 0; pick < rows; ++pick) {
        if (ids[pick] != expert) continue;
        expandedXOut.set_row({place}, x.row({pick / picks}));
        expandedRowIdxOut.set({pick}, place++);
      }
    }
    require(place == rows, "expertIdx holds an id outside activeExpertRange");
  };
}

ACLNN_OPERATOR(aclnnClippedSwiglu, kEntry, (In, x), (MaybeIn, groupIndex), (int64_t, dim), (double, alpha),
               (double, limit), (double, bias), (bool, interleaved), (Out, out)) {
  require_rows(x);
  require_absent({groupIndex});
  require((dim == -1 || dim == 1) && x.size(1) % 2 == 0, "only halving the last axis is modelled");
  require(limit > 0 && std::isfinite(static_cast<float>(limit)), "limit must be a positive f32");
  const int64_t width = x.size(1) / 2;
  require_form(out, x.dtype, {x.size(0), width});
  return [=] {
    for (int64_t m = 0; m < x.size(0); ++m) {
      const Row both = x.row({m});
      for (int64_t i = 0; i < width; ++i) {
        const double gate = std::min(both[interleaved ? 2 * i : i], limit);
        const double up = std::clamp(both[interleaved ? 2 * i + 1 : width + i], -limit, limit);
        out.set({m, i}, gate / (1 + std::exp(-alpha * gate)) * (up + bias));
      }
    }
  };
}

ACLNN_OPERATOR(aclnnSwiGlu, kEntry, (In, x), (int64_t, dim), (Out, out)) {
  return plan_aclnnClippedSwiglu(x, {}, dim, 1, std::numeric_limits<float>::max(), 0, false, out);
}

ACLNN_OPERATOR(aclnnMoeFinalizeRoutingV2, kEntry, (In, expandedX), (In, expandedRowIdx), (MaybeIn, x1), (MaybeIn, x2),
               (MaybeIn, bias), (In, scales), (MaybeIn, expertIdx), (int64_t, dropPadMode), (Out, out)) {
  require_rows(expandedX);
  require_absent({x1, x2, bias, expertIdx});
  require(dropPadMode == 2, "only places by token, with none dropped, are modelled");
  const int64_t tokens = scales.size(0), picks = scales.size(1), width = expandedX.size(1);
  require_dtype(scales, {ACL_BF16, ACL_FLOAT16, ACL_FLOAT});
  require(
      scales.dtype == expandedX.dtype || chip() == k950 || (scales.dtype == ACL_FLOAT && expandedX.dtype == ACL_BF16),
      "A2 and A3 mix only f32 scales with bf16 rows");
  require_form(scales, scales.dtype, {tokens, picks});
  require_form(expandedX, expandedX.dtype, {tokens * picks, width});
  require_form(expandedRowIdx, ACL_INT32, {tokens * picks});
  require_form(out, expandedX.dtype, {tokens, width});
  return [=] {
    for (int64_t t = 0; t < tokens; ++t) {
      Row sums(width);
      for (int64_t j = 0; j < picks; ++j) {
        const Row row = expandedX.row({expandedRowIdx.integer({t * picks + j})});
        for (int64_t i = 0; i < width; ++i) sums[i] += scales.at({t, j}) * row[i];
      }
      out.set_row({t}, sums);
    }
  };
}
