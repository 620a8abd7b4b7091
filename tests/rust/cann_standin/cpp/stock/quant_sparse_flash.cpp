// Attention over the indexer's picks, on rows of 656 bytes.
#include <bit>

#include "base/indexer.h"
#include "base/lists.h"
#include "base/softmax.h"

using namespace standin;

constexpr Entry kEntry{"stock", kA2A3And950, Strides::kPaddedPages};
constexpr Entry kSecondVersion{"stock", k950, Strides::kPaddedPages, "aclnnKvQuantSparseFlashAttention"};

ACLNN_OPERATOR(aclnnKvQuantSparseFlashAttentionV2, kSecondVersion, (In, query), (In, key), (In, value),
               (In, sparseIndices), (MaybeIn, keyScale), (MaybeIn, valueScale), (MaybeIn, blockTable), (MaybeIn, lenQ),
               (MaybeIn, lenKv), (MaybeIn, sinks), (double, scaleValue), (int64_t, keyQuantMode),
               (int64_t, valueQuantMode), (int64_t, sparseBlockSize), (Text, layoutQuery), (Text, layoutKv),
               (int64_t, sparseMode), (int64_t, preTokens), (int64_t, nextTokens), (int64_t, attentionMode),
               (int64_t, quantScaleRepoMode), (int64_t, tileSize), (int64_t, ropeHeadDim), (Out, out)) {
  require_no_window(preTokens, nextTokens);
  require_absent({keyScale, valueScale});
  require(Shape{keyQuantMode, valueQuantMode, attentionMode, quantScaleRepoMode, tileSize, ropeHeadDim} ==
              Shape{2, 2, 2, 1, 128, 64},
          "no kernel for these modes");
  const auto queries = Sequences::from_lengths(parse_layout(layoutQuery, "PA_BSND"), query, lenQ, {});
  const auto keys = Sequences::from_lengths(parse_layout(layoutKv, "PA_BSND"), key, lenKv, blockTable);
  const int64_t heads = query.size(-2), block = sparseBlockSize;
  const bool on_950 = chip() == k950;
  require_layout_pair(queries.layout, keys.layout);
  require_dtype(query, {ACL_FLOAT16, ACL_BF16});
  require_dtype(key, {ACL_INT8, on_950 ? ACL_FLOAT8_E4M3FN : ACL_INT8});
  require(on_950 || key.contiguous(), "this chip takes no padded pages");
  require(query.size(-1) == 576 && heads <= 128 && (std::has_single_bit<uint64_t>(heads) || (on_950 && heads == 48)),
          "no kernel for this query");
  require(std::has_single_bit<uint64_t>(block) && block <= (on_950 ? 1 : 16), "no kernel for this sparseBlockSize");
  for (const Tensor& cache : {key, value}) require_form(cache, key.dtype, with_tail(key, 2, {1, 656}));
  require_form(sparseIndices, ACL_INT32, with_tail(query, 2, {1, sparseIndices.size(-1)}));
  require_form(sinks, ACL_FLOAT, {heads});
  require_form(out, query.dtype, with_tail(query, 1, {512}));

  // Packed rows past the last sequence stay unwritten.
  return [=] {
    for (int64_t b = 0; b < queries.batch; ++b) {
      for (int64_t i = 0; i < queries.rows(query, b).size(0); ++i) {
        const int64_t later_queries = queries.length(query, b) - 1 - i;
        const int64_t limit = later_queries < 0 ? 0 : keys.length(key, b) - (sparseMode == 3 ? later_queries : 0);
        std::vector<Row> rows;
        const auto listed = listed_keys(queries.rows(sparseIndices, b).row({i, 0}), block, limit, !on_950);
        for (int64_t j : listed.value_or(Shape{})) {
          const Row bytes = keys.key(key.as_bytes(), b, j);
          rows.push_back(dequantised(field(bytes, 0, 512, key.dtype), field(bytes, 640, 4, ACL_FLOAT),
                                     field(bytes, 512, 64, query.dtype)));
        }
        for (int64_t h = 0; h < heads; ++h) {
          const Row head = queries.rows(query, b).row({i, h});
          Softmax softmax(512, sinks && limit > 0 ? sinks.at({h}) : -INFINITY);
          if (!listed) softmax.add(kStale, Row(512, kStale));
          for (const Row& row : rows) softmax.add(scaleValue * dot(head, row), Row(row.begin(), row.begin() + 512));
          queries.rows(out, b).set_row({i, h}, softmax.mean());
        }
      }
    }
  };
}

ACLNN_OPERATOR(aclnnKvQuantSparseFlashAttention, kEntry, (In, query), (In, key), (In, value), (In, sparseIndices),
               (MaybeIn, keyScale), (MaybeIn, valueScale), (MaybeIn, blockTable), (MaybeIn, lenQ), (MaybeIn, lenKv),
               (double, scaleValue), (int64_t, keyQuantMode), (int64_t, valueQuantMode), (int64_t, sparseBlockSize),
               (Text, layoutQuery), (Text, layoutKv), (int64_t, sparseMode), (int64_t, preTokens),
               (int64_t, nextTokens), (int64_t, attentionMode), (int64_t, quantScaleRepoMode), (int64_t, tileSize),
               (int64_t, ropeHeadDim), (Out, out)) {
  return plan_aclnnKvQuantSparseFlashAttentionV2(
      query, key, value, sparseIndices, keyScale, valueScale, blockTable, lenQ, lenKv, {}, scaleValue, keyQuantMode,
      valueQuantMode, sparseBlockSize, layoutQuery, layoutKv, sparseMode, preTokens, nextTokens, attentionMode,
      quantScaleRepoMode, tileSize, ropeHeadDim, out);
}
