// The indexer's gradient, second version and quantised forms, as CANN itself ships them.
#include "base/indexer.h"

using namespace standin;

constexpr Entry kEntry{"stock", kA2A3And950};
constexpr Entry kQuantised{"stock", kA2A3And950, Strides::kPaddedPages};

ACLNN_OPERATOR(aclnnLightningIndexerGrad, kEntry, (In, query), (In, key), (In, dy), (In, sparseIndices), (In, weights),
               (MaybeIn, actualSeqLengthsQuery), (MaybeIn, actualSeqLengthsKey), (int64_t, headNum), (Text, layout),
               (int64_t, sparseMode), (int64_t, preTokens), (int64_t, nextTokens), (bool, deterministic), (Out, dq),
               (Out, dk), (Out, dweights)) {
  require_no_window(preTokens, nextTokens);
  require(headNum == 0 || headNum == query.size(-2), "headNum must be 0 or the number of query heads");
  require(release() > Release::kMarch || query.size(-2) == 64, "there must be 64 query heads");
  return Indexer::from_lengths(IndexerBuild::kStock, query, key, weights, actualSeqLengthsQuery, actualSeqLengthsKey,
                               {}, layout, layout, sparseIndices.size(-1), sparseMode)
      .backward(dy, sparseIndices, dq, dk, dweights);
}

ACLNN_OPERATOR(aclnnLightningIndexerV2Metadata, kEntry, (MaybeIn, cuSeqlensQ), (MaybeIn, cuSeqlensK),
               (MaybeIn, sequsedQ), (MaybeIn, sequsedK), (MaybeIn, cmpResidualK), (int64_t, numHeadsQ),
               (int64_t, numHeadsK), (int64_t, headDim), (int64_t, topk), (int64_t, batchSize), (int64_t, maxSeqlenQ),
               (int64_t, maxSeqlenK), (Text, layoutQ), (Text, layoutK), (int64_t, maskMode), (int64_t, cmpRatio),
               (Out, metadataOut)) {
  if (release() == Release::kAugust && !cmpResidualK) violation("a null cmpResidualK was dereferenced");
  require_metadata(metadataOut);
  const Tensor residual = cmpResidualK.elements() > 0 ? Tensor(cmpResidualK) : Tensor{};
  return [=] {
    const Row digest = metadata_digest({numHeadsQ, numHeadsK, headDim, topk, batchSize, maskMode, cmpRatio},
                                       layoutQ + layoutK, {cuSeqlensQ, cuSeqlensK, sequsedQ, sequsedK, residual});
    write_metadata(metadataOut, digest, {maxSeqlenQ, maxSeqlenK});
  };
}

static Kernel second_version(const Tensor& q, const Tensor& k, const Tensor& w, const Tensor& cuSeqlensQ,
                             const Tensor& cuSeqlensK, const Tensor& sequsedQ, const Tensor& sequsedK,
                             const Tensor& cmpResidualK, const Tensor& blockTable, const Tensor& outputIdxOffset,
                             const Tensor& metadata, int64_t topk, int64_t maxSeqlenQ, const Text& layoutQ,
                             const Text& layoutK, int64_t maskMode, int64_t cmpRatio, int64_t returnValue,
                             const Tensor& sparseIndices, const Tensor& sparseValues, const Tensor& qScale = {},
                             const Tensor& kScale = {}) {
  require_absent({outputIdxOffset});
  require(metadata || chip() != k950, "this chip needs the metadata");
  require_metadata(metadata);
  require(cmpResidualK.present == (cmpRatio > 1 && maskMode == 3),
          "cmpResidualK is given exactly when cmpRatio > 1 in mode 3");
  require(returnValue == 0 || returnValue == 1, "returnValue must be 0 or 1");
  if (!returnValue) require_form(sparseValues, kScale ? ACL_BF16 : ACL_FLOAT, {0});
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
      .residual = cmpResidualK,
      .query_scale = qScale,
      .key_scale = kScale};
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

ACLNN_OPERATOR(aclnnLightningIndexerV2, kEntry, (In, q), (In, k), (In, w), (MaybeIn, cuSeqlensQ), (MaybeIn, cuSeqlensK),
               (MaybeIn, sequsedQ), (MaybeIn, sequsedK), (MaybeIn, cmpResidualK), (MaybeIn, blockTable),
               (MaybeIn, outputIdxOffset), (MaybeIn, metadata), (int64_t, topk), (int64_t, maxSeqlenQ), (Text, layoutQ),
               (Text, layoutK), (int64_t, maskMode), (int64_t, cmpRatio), (int64_t, returnValue), (Out, sparseIndices),
               (Out, sparseValues)) {
  return second_version(q, k, w, cuSeqlensQ, cuSeqlensK, sequsedQ, sequsedK, cmpResidualK, blockTable, outputIdxOffset,
                        metadata, topk, maxSeqlenQ, layoutQ, layoutK, maskMode, cmpRatio, returnValue, sparseIndices,
                        sparseValues);
}

ACLNN_OPERATOR(aclnnQuantLightningIndexerV2Metadata, kEntry, (MaybeIn, cuSeqlensQ), (MaybeIn, cuSeqlensK),
               (MaybeIn, sequsedQ), (MaybeIn, sequsedK), (MaybeIn, cmpResidualK), (int64_t, numHeadsQ),
               (int64_t, numHeadsK), (int64_t, headDim), (int64_t, topk), (int64_t, quantMode), (int64_t, batchSize),
               (int64_t, maxSeqlenQ), (int64_t, maxSeqlenK), (Text, layoutQ), (Text, layoutK), (int64_t, maskMode),
               (int64_t, cmpRatio), (Out, metadataOut)) {
  require(quantMode == 1 || quantMode == 2, "quantMode must be 1 or 2");
  return plan_aclnnLightningIndexerV2Metadata(cuSeqlensQ, cuSeqlensK, sequsedQ, sequsedK, cmpResidualK, numHeadsQ,
                                              numHeadsK, headDim, topk, batchSize, maxSeqlenQ, maxSeqlenK, layoutQ,
                                              layoutK, maskMode, cmpRatio, metadataOut);
}

ACLNN_OPERATOR(aclnnQuantLightningIndexerV2, kQuantised, (In, q), (In, k), (In, w), (In, qScale), (In, kScale),
               (MaybeIn, cuSeqlensQ), (MaybeIn, cuSeqlensK), (MaybeIn, sequsedQ), (MaybeIn, sequsedK),
               (MaybeIn, cmpResidualK), (MaybeIn, blockTable), (MaybeIn, outputIdxOffset), (MaybeIn, metadata),
               (int64_t, topk), (int64_t, quantMode), (int64_t, maxSeqlenQ), (Text, layoutQ), (Text, layoutK),
               (int64_t, maskMode), (int64_t, cmpRatio), (int64_t, returnValue), (Out, sparseIndices),
               (Out, sparseValues)) {
  require(quantMode == (k.dtype == ACL_INT8 ? 2 : 1), "quantMode is not that of the keys");
  require(!returnValue || chip() == k950, "this chip returns no values");
  return second_version(q, k, w, cuSeqlensQ, cuSeqlensK, sequsedQ, sequsedK, cmpResidualK, blockTable, outputIdxOffset,
                        metadata, topk, maxSeqlenQ, layoutQ, layoutK, maskMode, cmpRatio, returnValue, sparseIndices,
                        sparseValues, qScale, kScale);
}

ACLNN_OPERATOR(aclnnQuantLightningIndexer, kQuantised, (In, query), (In, key), (In, weights), (In, qScale),
               (In, kScale), (MaybeIn, lenQ), (MaybeIn, lenK), (MaybeIn, blockTable), (int64_t, queryQuantMode),
               (int64_t, keyQuantMode), (Text, layoutQuery), (Text, layoutKey), (int64_t, sparseCount),
               (int64_t, sparseMode), (int64_t, preTokens), (int64_t, nextTokens), (Out, out)) {
  require_no_window(preTokens, nextTokens);
  require(queryQuantMode == 0 && keyQuantMode == 0, "both modes must be 0");
  Indexer indexer = Indexer::from_lengths(IndexerBuild::kStock, query, key, weights, lenQ, lenK, blockTable,
                                          layoutQuery, layoutKey, sparseCount, sparseMode);
  indexer.query_scale = qScale;
  indexer.key_scale = kScale;
  return indexer.forward(out, {});
}
