// Sparse flash attention with sinks. It launches the first version's kernel, which has gained an input for them.
#include "base/sparse_flash.h"

using namespace standin;

constexpr Entry kEntry{.package = "stock", .chips = kA2A3And950, .type = "SparseFlashAttention"};

ACLNN_OPERATOR(aclnnSparseFlashAttentionV2, kEntry, (In, query), (In, key), (In, value), (In, sparseIndices),
               (MaybeIn, blockTable), (MaybeIn, actualSeqLengthsQuery), (MaybeIn, actualSeqLengthsKv),
               (MaybeIn, queryRope), (MaybeIn, keyRope), (MaybeIn, sinks), (double, scaleValue),
               (int64_t, sparseBlockSize), (Text, layoutQuery), (Text, layoutKv), (int64_t, sparseMode),
               (int64_t, preTokens), (int64_t, nextTokens), (int64_t, attentionMode), (bool, returnSoftmaxLse),
               (Out, attentionOut), (Out, softmaxMax), (Out, softmaxSum)) {
  const SparseFlash attention(query, key, value, sparseIndices, blockTable, actualSeqLengthsQuery, actualSeqLengthsKv,
                              queryRope, keyRope, sinks, scaleValue, sparseBlockSize, layoutQuery, layoutKv, sparseMode,
                              preTokens, nextTokens, attentionMode, returnSoftmaxLse, attentionOut, softmaxMax,
                              softmaxSum);
  return attention.plan();
}
