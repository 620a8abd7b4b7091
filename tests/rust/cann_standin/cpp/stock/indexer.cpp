// The lightning indexer as CANN itself ships it.
#include "base/indexer.h"

using namespace standin;

constexpr Entry kEntry{"stock", kA2A3And950};
constexpr int64_t kMetadataSize = 2048;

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

ACLNN_OPERATOR(aclnnLightningIndexerGrad, kEntry, (In, query), (In, key), (In, dy), (In, sparseIndices), (In, weights),
               (MaybeIn, actualSeqLengthsQuery), (MaybeIn, actualSeqLengthsKey), (int64_t, headNum), (Text, layout),
               (int64_t, sparseMode), (int64_t, preTokens), (int64_t, nextTokens), (bool, deterministic), (Out, dq),
               (Out, dk), (Out, dweights)) {
  require_no_window(preTokens, nextTokens);
  require(headNum == 0 || headNum == query.size(-2), "headNum must be 0 or the number of query heads");
  return Indexer::from_lengths(IndexerBuild::kStock, query, key, weights, actualSeqLengthsQuery, actualSeqLengthsKey,
                               {}, layout, layout, sparseIndices.size(-1), sparseMode)
      .backward(dy, sparseIndices, dq, dk, dweights);
}

ACLNN_OPERATOR(aclnnLightningIndexerV2Metadata, kEntry, (MaybeIn, cuSeqlensQ), (MaybeIn, cuSeqlensK),
               (MaybeIn, sequsedQ), (MaybeIn, sequsedK), (MaybeIn, cmpResidualK), (int64_t, numHeadsQ),
               (int64_t, numHeadsK), (int64_t, headDim), (int64_t, topk), (int64_t, batchSize), (int64_t, maxSeqlenQ),
               (int64_t, maxSeqlenK), (Text, layoutQ), (Text, layoutK), (int64_t, maskMode), (int64_t, cmpRatio),
               (Out, metadataOut)) {
  require_form(metadataOut, ACL_INT32, {kMetadataSize});
  return [=] {
    const Row digest = metadata_digest({numHeadsQ, numHeadsK, headDim, topk, batchSize, maskMode, cmpRatio},
                                       layoutQ + layoutK, {cuSeqlensQ, cuSeqlensK, sequsedQ, sequsedK, cmpResidualK});
    write_metadata(metadataOut, digest, {maxSeqlenQ, maxSeqlenK});
  };
}

ACLNN_OPERATOR(aclnnLightningIndexerV2, kEntry, (In, q), (In, k), (In, w), (MaybeIn, cuSeqlensQ), (MaybeIn, cuSeqlensK),
               (MaybeIn, sequsedQ), (MaybeIn, sequsedK), (MaybeIn, cmpResidualK), (MaybeIn, blockTable),
               (MaybeIn, outputIdxOffset), (MaybeIn, metadata), (int64_t, topk), (int64_t, maxSeqlenQ), (Text, layoutQ),
               (Text, layoutK), (int64_t, maskMode), (int64_t, cmpRatio), (int64_t, returnValue), (Out, sparseIndices),
               (Out, sparseValues)) {
  require_absent({outputIdxOffset});
  require(metadata || chip() != k950, "this chip needs the metadata");
  require_form(metadata, ACL_INT32, {kMetadataSize});
  require(cmpResidualK.present == (cmpRatio > 1 && maskMode == 3),
          "cmpResidualK is given exactly when cmpRatio > 1 in mode 3");
  require(returnValue == 0 || returnValue == 1, "returnValue must be 0 or 1");
  if (!returnValue) require_form(sparseValues, ACL_FLOAT, {0});
  const Indexer indexer{
      .build = IndexerBuild::kV2,
      .query = q,
      .key = k,
      .weights = w,
      .queries = Sequences::from_offsets(parse_layout(layoutQ, "PA_BBND"), q, cuSeqlensQ, sequsedQ, {}),
      .keys = Sequences::from_offsets(parse_layout(layoutK, "PA_BBND"), k, cuSeqlensK, sequsedK, blockTable),
      .count = topk,
      .mode = maskMode,
      .ratio = cmpRatio,
      .residual = cmpResidualK};
  return [=, pick = indexer.forward(sparseIndices, returnValue ? Tensor(sparseValues) : Tensor{})] {
    const int64_t longest_query = longest(indexer.queries, q);
    require(maxSeqlenQ == -1 || maxSeqlenQ >= longest_query, "a query is longer than maxSeqlenQ");
    if (metadata) {
      const Row digest = metadata_digest({q.size(-2), 1, q.size(-1), topk, indexer.keys.batch, maskMode, cmpRatio},
                                         layoutQ + layoutK, {cuSeqlensQ, cuSeqlensK, sequsedQ, sequsedK, cmpResidualK});
      check_metadata(metadata, digest, {longest_query, longest(indexer.keys, k)});
    }
    pick();
  };
}
