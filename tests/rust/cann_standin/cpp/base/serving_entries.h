// The two entry points that CANN and vllm-ascend's package export with the same prototypes. Define `kEntry` first.
#pragma once

#include "base/indexer.h"
#include "base/sparse_flash.h"

ACLNN_OPERATOR(aclnnLightningIndexer, kEntry, (In, query), (In, key), (In, weights), (MaybeIn, actualSeqLengthsQuery),
               (MaybeIn, actualSeqLengthsKey), (MaybeIn, blockTable), (Text, layoutQuery), (Text, layoutKey),
               (int64_t, sparseCount), (int64_t, sparseMode), (int64_t, preTokens), (int64_t, nextTokens),
               (bool, returnValues), (Out, indicesOut), (Out, valuesOut)) {
  require_no_window(preTokens, nextTokens);
  require(!returnValues || !blockTable, "values are returned for unpaged keys only");
  if (!returnValues) require_form(valuesOut, query.dtype, {0});
  return Indexer::from_lengths(IndexerBuild::kStock, query, key, weights, actualSeqLengthsQuery, actualSeqLengthsKey,
                               blockTable, layoutQuery, layoutKey, sparseCount, sparseMode)
      .forward(indicesOut, returnValues ? Tensor(valuesOut) : Tensor{});
}

ACLNN_OPERATOR(aclnnSparseFlashAttention, kEntry, (In, query), (In, key), (In, value), (In, sparseIndices),
               (MaybeIn, blockTable), (MaybeIn, actualSeqLengthsQuery), (MaybeIn, actualSeqLengthsKv),
               (MaybeIn, queryRope), (MaybeIn, keyRope), (double, scaleValue), (int64_t, sparseBlockSize),
               (Text, layoutQuery), (Text, layoutKv), (int64_t, sparseMode), (int64_t, preTokens),
               (int64_t, nextTokens), (int64_t, attentionMode), (bool, returnSoftmaxLse), (Out, attentionOut),
               (Out, softmaxMax), (Out, softmaxSum)) {
  const SparseFlash attention(query, key, value, sparseIndices, blockTable, actualSeqLengthsQuery, actualSeqLengthsKv,
                              queryRope, keyRope, Tensor{}, scaleValue, sparseBlockSize, layoutQuery, layoutKv,
                              sparseMode, preTokens, nextTokens, attentionMode, returnSoftmaxLse, attentionOut,
                              softmaxMax, softmaxSum);
  return attention.plan();
}
