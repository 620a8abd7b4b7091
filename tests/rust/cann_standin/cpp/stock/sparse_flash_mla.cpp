// DeepSeek-V4's attention: a sliding window, compressed rows and a sink in one softmax. Only packed queries over paged
// caches are modelled.
#include <bit>
#include <numeric>

#include "base/lists.h"
#include "base/sequences.h"
#include "base/softmax.h"

using namespace standin;

namespace {

constexpr Entry kEntry{"stock", kA2A3And950};
constexpr Entry kQuantised{"stock", k950, Strides::kPaddedPages};
constexpr int64_t kHeadSize = 512;
// By quantMode, which is 0 for plain rows.
constexpr int64_t kRowSizes[] = {kHeadSize, 608, 584};

Row stored_row(const Sequences& sequences, const Tensor& cache, int64_t b, int64_t j, int64_t mode) {
  if (mode == 0) return sequences.key(cache, b, j);
  const int64_t size = cache.size(1), row = j % size;
  const Row page = cache.as_bytes()[sequences.table.integer({b, j / size})].values();
  if (mode == 1) {
    return dequantised(field(page, row * 608 + 128, 448, ACL_FLOAT8_E4M3FN), field(page, row * 608 + 576, 7, ACL_BF16),
                       field(page, row * 608, 64, ACL_BF16));
  }
  Row scales = field(page, size * 576 + row * 8, 7, ACL_UINT8);
  for (double& scale : scales) scale = std::exp2(scale - 127);
  return dequantised(field(page, row * 576, 448, ACL_FLOAT8_E4M3FN), scales,
                     field(page, row * 576 + 448, 64, ACL_BF16));
}

// Only the number of the earlier parameters is modelled, in the release's headers.
void require_current_prototype() {
  if (release() == Release::kJune) violation("the window was called with the prototype of a later release");
}

void require_compression(int64_t ratio, int64_t topk) {
  if (chip() == k950) return;
  if (topk == 0) return require(ratio == 128, "cmpRatio must be 128 without indices");
  const bool later = release() > Release::kAugust;
  require(ratio == 4 || (later && ratio <= 2), "no kernel for this cmpRatio with indices");
  require(later ? topk <= 8192 : topk == 512 || topk == 1024, "no kernel for this number of indices");
}

void require_modes(int64_t heads, bool compressed, int64_t ratio, int64_t window_mode, int64_t compressed_mode,
                   int64_t left, int64_t right, const Text& query_layout, const Text& cache_layout) {
  const bool on_950 = chip() == k950;
  require(query_layout == "TND" && cache_layout == "PA_BBND", "the layouts must be TND and PA_BBND");
  require(heads <= 128 && (on_950 || std::has_single_bit<uint64_t>(heads)), "no kernel for this number of heads");
  require(window_mode == 4, "oriMaskMode must be 4");
  require(right == 0 && (on_950 ? left >= 0 : left == 127), "no kernel for this window");
  require(compressed ? ratio >= 1 && ratio <= 128 : ratio == 1, "cmpRatio is out of range");
  // Without compressed rows the documents ask for 0 in one table and, for A2 and A3, for 3 in another.
  require(compressed_mode == (compressed || !on_950 ? 3 : 0), "cmpMaskMode has the wrong value");
}

}  // namespace

ACLNN_OPERATOR(aclnnSparseFlashMlaMetadata, kEntry, (MaybeIn, cuSeqlensQ), (MaybeIn, cuSeqlensOriKv),
               (MaybeIn, cuSeqlensCmpKv), (MaybeIn, sequsedQ), (MaybeIn, sequsedOriKv), (MaybeIn, sequsedCmpKv),
               (MaybeIn, cmpResidualKv), (MaybeIn, oriTopkLength), (MaybeIn, cmpTopkLength), (int64_t, numHeadsQ),
               (int64_t, numHeadsKv), (int64_t, headDim), (int64_t, batchSize), (int64_t, maxSeqlenQ),
               (int64_t, maxSeqlenOriKv), (int64_t, maxSeqlenCmpKv), (int64_t, oriTopk), (int64_t, cmpTopk),
               (int64_t, cmpRatio), (int64_t, oriMaskMode), (int64_t, cmpMaskMode), (int64_t, oriWinLeft),
               (int64_t, oriWinRight), (Text, layoutQ), (Text, layoutKv), (bool, hasOriKv), (bool, hasCmpKv),
               (Out, metadataOut)) {
  require_current_prototype();
  require_absent({cuSeqlensOriKv, cuSeqlensCmpKv, oriTopkLength, cmpTopkLength});
  require(hasOriKv && oriTopk == 0, "hasOriKv must be true and oriTopk 0");
  require_modes(numHeadsQ, hasCmpKv, cmpRatio, oriMaskMode, cmpMaskMode, oriWinLeft, oriWinRight, layoutQ, layoutKv);
  if (hasCmpKv) require_compression(cmpRatio, cmpTopk);
  require_metadata(metadataOut);
  return [=] {
    const Row digest =
        metadata_digest({numHeadsQ, numHeadsKv, headDim, batchSize, cmpTopk, cmpRatio, oriWinLeft, hasCmpKv}, "",
                        {cuSeqlensQ, sequsedQ, sequsedOriKv, sequsedCmpKv, cmpResidualKv});
    write_metadata(metadataOut, digest, {maxSeqlenQ, maxSeqlenOriKv, maxSeqlenCmpKv});
  };
}

static Kernel attend(const Tensor& q, const Tensor& oriKv, const Tensor& cmpKv, const Tensor& oriSparseIndices,
                     const Tensor& cmpSparseIndices, const Tensor& oriBlockTable, const Tensor& cmpBlockTable,
                     const Tensor& cuSeqlensQ, const Tensor& cuSeqlensOriKv, const Tensor& cuSeqlensCmpKv,
                     const Tensor& sequsedQ, const Tensor& sequsedOriKv, const Tensor& sequsedCmpKv,
                     const Tensor& cmpResidualKv, const Tensor& oriTopkLength, const Tensor& cmpTopkLength,
                     const Tensor& sinks, const Tensor& metadata, double softmaxScale, int64_t cmpRatio,
                     int64_t oriMaskMode, int64_t cmpMaskMode, int64_t oriWinLeft, int64_t oriWinRight,
                     const Text& layoutQ, const Text& layoutKv, int64_t topkValueMode, bool returnSoftmaxLse,
                     const Tensor& attnOut, int64_t quantMode = 0) {
  require_current_prototype();
  require_absent({oriSparseIndices, cuSeqlensOriKv, cuSeqlensCmpKv, oriTopkLength, cmpTopkLength});
  require(oriKv.present, "oriKv is needed");
  require(topkValueMode == 1, "topkValueMode must be 1");
  require(!returnSoftmaxLse, "the log-sum-exp is not modelled");
  const int64_t heads = q.size(1);
  require_modes(heads, cmpKv.present, cmpRatio, oriMaskMode, cmpMaskMode, oriWinLeft, oriWinRight, layoutQ, layoutKv);
  require_dtype(q, {ACL_FLOAT16, ACL_BF16});
  require(q.size(-1) == kHeadSize, "the head size must be 512");
  require_form(sinks, ACL_FLOAT, {heads});
  require_metadata(metadata);
  require_form(attnOut, q.dtype, q.shape);

  const auto queries = Sequences::from_offsets(Layout::kPacked, q, cuSeqlensQ, sequsedQ, {});
  const auto paged = [&](const Tensor& cache, const Tensor& lengths, const Tensor& table) {
    require_form(cache, quantMode ? ACL_FLOAT8_E4M3FN : q.dtype, with_tail(cache, 2, {1, kRowSizes[quantMode]}));
    const auto sequences = Sequences::from_lengths(Layout::kPaged, cache, lengths, table);
    require(sequences.batch == queries.batch, "a cache and the queries have different batch sizes");
    return sequences;
  };
  const Sequences window = paged(oriKv, sequsedOriKv, oriBlockTable);
  const Sequences compressed = cmpKv ? paged(cmpKv, sequsedCmpKv, cmpBlockTable) : Sequences{};
  if (!cmpKv) require_absent({cmpSparseIndices, cmpBlockTable, sequsedCmpKv, cmpResidualKv});
  require(cmpRatio == 1 || cmpResidualKv.present, "cmpResidualKv is needed when cmpRatio > 1");
  require_form(cmpResidualKv, ACL_INT32, {queries.batch});
  const int64_t topk = cmpSparseIndices ? cmpSparseIndices.size(-1) : 0;
  require_form(cmpSparseIndices, ACL_INT32, {q.size(0), 1, topk});
  if (cmpKv) require_compression(cmpRatio, topk);

  const auto visible_rows = [=](int64_t b, int64_t i) {
    std::vector<Row> rows;
    const int64_t later_queries = queries.length(q, b) - 1 - i;
    const int64_t end = window.length(oriKv, b) - later_queries;
    for (int64_t j = std::max<int64_t>(end - 1 - oriWinLeft, 0); j < end; ++j)
      rows.push_back(stored_row(window, oriKv, b, j, quantMode));
    if (!cmpKv) return rows;
    const int64_t tokens = compressed.length(cmpKv, b) * cmpRatio + (cmpResidualKv ? cmpResidualKv.integer({b}) : 0);
    const int64_t limit = std::max<int64_t>(tokens - later_queries, 0) / cmpRatio;
    std::optional listed = Shape(limit);
    std::iota(listed->begin(), listed->end(), 0);
    if (cmpSparseIndices) listed = listed_keys(cmpSparseIndices.row({queries.start(b) + i, 0}), 1, limit, false);
    if (!listed) rows.assign(1, Row(kHeadSize, kStale));
    for (int64_t j : listed.value_or(Shape{})) rows.push_back(stored_row(compressed, cmpKv, b, j, quantMode));
    return rows;
  };

  // Rows that see no key, and rows past the last sequence, stay unwritten.
  return [=] {
    const Row digest = metadata_digest({heads, 1, kHeadSize, queries.batch, topk, cmpRatio, oriWinLeft, cmpKv.present},
                                       "", {cuSeqlensQ, sequsedQ, sequsedOriKv, sequsedCmpKv, cmpResidualKv});
    check_metadata(metadata, digest, {longest(queries, q), longest(window, oriKv), longest(compressed, cmpKv)});
    for (int64_t b = 0; b < queries.batch; ++b) {
      for (int64_t i = 0; i < queries.length(q, b); ++i) {
        const std::vector<Row> rows = visible_rows(b, i);
        for (int64_t h = 0; h < heads && !rows.empty(); ++h) {
          const Row head = queries.rows(q, b).row({i, h});
          Softmax softmax(kHeadSize, sinks.at({h}));
          for (const Row& row : rows) softmax.add(softmaxScale * dot(head, row), row);
          queries.rows(attnOut, b).set_row({i, h}, softmax.mean());
        }
      }
    }
  };
}

ACLNN_OPERATOR(aclnnSparseFlashMla, kEntry, (In, q), (MaybeIn, oriKv), (MaybeIn, cmpKv), (MaybeIn, oriSparseIndices),
               (MaybeIn, cmpSparseIndices), (MaybeIn, oriBlockTable), (MaybeIn, cmpBlockTable), (MaybeIn, cuSeqlensQ),
               (MaybeIn, cuSeqlensOriKv), (MaybeIn, cuSeqlensCmpKv), (MaybeIn, sequsedQ), (MaybeIn, sequsedOriKv),
               (MaybeIn, sequsedCmpKv), (MaybeIn, cmpResidualKv), (MaybeIn, oriTopkLength), (MaybeIn, cmpTopkLength),
               (In, sinks), (In, metadata), (double, softmaxScale), (int64_t, cmpRatio), (int64_t, oriMaskMode),
               (int64_t, cmpMaskMode), (int64_t, oriWinLeft), (int64_t, oriWinRight), (Text, layoutQ), (Text, layoutKv),
               (int64_t, topkValueMode), (bool, returnSoftmaxLse), (Out, attnOut), (MaybeOut, softmaxLseOut)) {
  return attend(q, oriKv, cmpKv, oriSparseIndices, cmpSparseIndices, oriBlockTable, cmpBlockTable, cuSeqlensQ,
                cuSeqlensOriKv, cuSeqlensCmpKv, sequsedQ, sequsedOriKv, sequsedCmpKv, cmpResidualKv, oriTopkLength,
                cmpTopkLength, sinks, metadata, softmaxScale, cmpRatio, oriMaskMode, cmpMaskMode, oriWinLeft,
                oriWinRight, layoutQ, layoutKv, topkValueMode, returnSoftmaxLse, attnOut);
}

ACLNN_OPERATOR(aclnnMixedQuantSparseFlashMlaMetadata, kQuantised, (MaybeIn, cuSeqlensQ), (MaybeIn, cuSeqlensOriKv),
               (MaybeIn, cuSeqlensCmpKv), (MaybeIn, sequsedQ), (MaybeIn, sequsedOriKv), (MaybeIn, sequsedCmpKv),
               (MaybeIn, cmpResidualKv), (MaybeIn, oriTopkLength), (MaybeIn, cmpTopkLength), (int64_t, numHeadsQ),
               (int64_t, numHeadsKv), (int64_t, headDim), (int64_t, quantMode), (int64_t, batchSize),
               (int64_t, maxSeqlenQ), (int64_t, maxSeqlenOriKv), (int64_t, maxSeqlenCmpKv), (int64_t, oriTopk),
               (int64_t, cmpTopk), (int64_t, ropeHeadDim), (int64_t, cmpRatio), (int64_t, oriMaskMode),
               (int64_t, cmpMaskMode), (int64_t, oriWinLeft), (int64_t, oriWinRight), (Text, layoutQ), (Text, layoutKv),
               (bool, hasOriKv), (bool, hasCmpKv), (Out, metadataOut)) {
  require((quantMode == 1 || quantMode == 2) && ropeHeadDim == 64, "no kernel for this kind of row");
  return plan_aclnnSparseFlashMlaMetadata(cuSeqlensQ, cuSeqlensOriKv, cuSeqlensCmpKv, sequsedQ, sequsedOriKv,
                                          sequsedCmpKv, cmpResidualKv, oriTopkLength, cmpTopkLength, numHeadsQ,
                                          numHeadsKv, headDim, batchSize, maxSeqlenQ, maxSeqlenOriKv, maxSeqlenCmpKv,
                                          oriTopk, cmpTopk, cmpRatio, oriMaskMode, cmpMaskMode, oriWinLeft, oriWinRight,
                                          layoutQ, layoutKv, hasOriKv, hasCmpKv, metadataOut);
}

ACLNN_OPERATOR(aclnnMixedQuantSparseFlashMla, kQuantised, (In, q), (MaybeIn, oriKv), (MaybeIn, cmpKv),
               (MaybeIn, oriSparseIndices), (MaybeIn, cmpSparseIndices), (MaybeIn, oriBlockTable),
               (MaybeIn, cmpBlockTable), (MaybeIn, cuSeqlensQ), (MaybeIn, cuSeqlensOriKv), (MaybeIn, cuSeqlensCmpKv),
               (MaybeIn, sequsedQ), (MaybeIn, sequsedOriKv), (MaybeIn, sequsedCmpKv), (MaybeIn, cmpResidualKv),
               (MaybeIn, oriTopkLength), (MaybeIn, cmpTopkLength), (In, sinks), (In, metadata), (int64_t, quantMode),
               (int64_t, ropeHeadDim), (double, softmaxScale), (int64_t, cmpRatio), (int64_t, oriMaskMode),
               (int64_t, cmpMaskMode), (int64_t, oriWinLeft), (int64_t, oriWinRight), (Text, layoutQ), (Text, layoutKv),
               (int64_t, topkValueMode), (bool, returnSoftmaxLse), (Out, attnOut), (MaybeOut, softmaxLseOut)) {
  require((quantMode == 1 || quantMode == 2) && ropeHeadDim == 64, "no kernel for this kind of row");
  require(q.dtype == ACL_BF16 && q.size(1) > 1 && std::has_single_bit<uint64_t>(q.size(1)), "no kernel for q");
  require_absent({sequsedQ});
  return attend(q, oriKv, cmpKv, oriSparseIndices, cmpSparseIndices, oriBlockTable, cmpBlockTable, cuSeqlensQ,
                cuSeqlensOriKv, cuSeqlensCmpKv, sequsedQ, sequsedOriKv, sequsedCmpKv, cmpResidualKv, oriTopkLength,
                cmpTopkLength, sinks, metadata, softmaxScale, cmpRatio, oriMaskMode, cmpMaskMode, oriWinLeft,
                oriWinRight, layoutQ, layoutKv, topkValueMode, returnSoftmaxLse, attnOut, quantMode);
}
