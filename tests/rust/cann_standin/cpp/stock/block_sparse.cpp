// Block-sparse attention from index lists and from a block mask. Rows with nothing to attend to stay unwritten.
#include "base/blocks.h"
#include "base/sequences.h"

using namespace standin;

namespace {

constexpr Entry kRain{.package = "stock", .chips = kA2A3, .strides = Strides::kAny, .tiles_late = true};
constexpr Entry kBlockSparse{
    .package = "stock", .chips = kA2A3And950, .type = "BlockSparseAttention", .tiles_late = true};

struct Operands {
  Batch q, k, v, out;
  int64_t query_block, key_block;
};

Operands operands(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& out, const Text& layout,
                  const Text& key_layout, int64_t key_heads, const Shape& query_lengths, const Shape& key_lengths,
                  const Shape& block) {
  require(layout == key_layout && (layout == "TND" || layout == "BNSD"), "both layouts must be TND, or both BNSD");
  require(block.size() == 2 && block[0] > 0 && block[1] > 0, "blockShape must hold two positive sizes");
  require(block[1] % (chip() == k950 ? 16 : 128) == 0, "no kernel for this key block size");
  require(query.size(-1) == 64 || query.size(-1) == 128, "the head size must be 64 or 128");
  for (const Tensor& tensor : {key, value}) require_dtype(tensor, {query.dtype});
  require_form(out, query.dtype == ACL_FLOAT8_E4M3FN ? ACL_BF16 : query.dtype, query.shape);
  const Operands all{{query, layout, 0, query_lengths},
                     {key, layout, 0, key_lengths},
                     {value, layout, 0, key_lengths},
                     {out, layout, 0, query_lengths},
                     block[0],
                     block[1]};
  require_attention_shapes(all.q, all.k, all.v, all.out, key_heads);
  return all;
}

void dequantise(std::vector<Row>& rows, const Tensor& scales, int64_t b, int64_t h, int64_t block) {
  for (int64_t i = 0; i < std::ssize(rows); ++i) rows[i] = scaled(rows[i], scales.at({b, h, i / block, 0}));
}

}  // namespace

ACLNN_OPERATOR(aclnnRainFusionAttention, kRain, (In, query), (In, key), (In, value), (In, selectIdx),
               (In, selectNumIdx), (MaybeInts, blockShape), (MaybeIn, attenMask), (MaybeInts, actualSeqLengths),
               (MaybeInts, actualSeqLengthsKv), (MaybeIn, blockTable), (Text, qInputLayout), (Text, kvInputLayout),
               (int64_t, numKeyValueHeads), (int64_t, maskType), (double, scaleValue), (int64_t, innerPrecise),
               (int64_t, blockSize), (Out, attentionOut), (MaybeOut, softmaxLse)) {
  require_absent({attenMask, blockTable});
  require(maskType == 0 && blockSize == 0, "maskType and blockSize must be 0");
  require_dtype(query, {ACL_FLOAT16, ACL_BF16});
  require(innerPrecise == 0 || (innerPrecise == 1 && query.dtype == ACL_FLOAT16), "no kernel for this innerPrecise");
  require(release() > Release::kJanuary || !(actualSeqLengths.values.empty() || actualSeqLengthsKv.values.empty()),
          "both length lists are needed");
  // A padded layout silently ignores a list of the wrong size.
  const auto lengths = [&](const MaybeInts& list) {
    return qInputLayout == "TND" || std::ssize(list.values) == query.size(0) ? list.values : Shape{};
  };
  const Operands all = operands(query, key, value, attentionOut, qInputLayout, kvInputLayout, numKeyValueHeads,
                                lengths(actualSeqLengths), lengths(actualSeqLengthsKv), blockShape.values);
  const int64_t group = all.q.heads() / numKeyValueHeads;
  require(group < 128 && 128 % group == 0, "the head group must be below 128 and divide it");
  require_form(selectIdx, ACL_INT64, {selectIdx.size(0), all.q.heads(), selectIdx.size(2)});
  require_form(selectNumIdx, ACL_INT64, {selectNumIdx.size(0), all.q.heads()});
  return [=] {
    for_each_head(all.q, all.k, all.v, all.out, [&](const Head& head) {
      int64_t first_row = 0;
      for (int64_t b = 0; b < head.b; ++b) first_row += ceil_div(all.q.length(b), all.query_block);
      for (int64_t i = 0; i < std::ssize(head.q); ++i) {
        const int64_t row = first_row + i / all.query_block;
        Shape blocks;
        while (std::ssize(blocks) < selectNumIdx.integer({row, head.h})) {
          blocks.push_back(selectIdx.integer({row, head.h, std::ssize(blocks)}));
        }
        if (blocks.empty()) continue;
        head.out.set_row({i}, head.attend(i, scaleValue, blocks, all.key_block, INT64_MAX).mean());
      }
    });
  };
}

ACLNN_OPERATOR(aclnnBlockSparseAttentionV3, kBlockSparse, (In, query), (In, key), (In, value),
               (MaybeIn, blockSparseMask), (MaybeIn, attenMask), (MaybeInts, blockShape), (MaybeInts, actualSeqLengths),
               (MaybeInts, actualSeqLengthsKv), (MaybeIn, blockTable), (MaybeIn, qDequantScale),
               (MaybeIn, kDequantScale), (MaybeIn, vDequantScale), (MaybeIn, pQuantScale), (Text, qInputLayout),
               (Text, kvInputLayout), (int64_t, numKeyValueHeads), (int64_t, maskType), (double, scaleValue),
               (int64_t, innerPrecise), (int64_t, blockSize), (int64_t, preTokens), (int64_t, nextTokens),
               (int64_t, softmaxLseFlag), (int64_t, quantMode), (double, dstTypeMax), (Out, attentionOut),
               (MaybeOut, softmaxLse)) {
  require_absent({attenMask, blockTable, pQuantScale});
  require(blockSparseMask.present, "blockSparseMask is needed");
  require(maskType == 0 && blockSize == 0 && dstTypeMax == 0, "maskType, blockSize and dstTypeMax must be 0");
  require(preTokens == INT32_MAX && nextTokens == INT32_MAX, "preTokens and nextTokens must be 2147483647");
  require(actualSeqLengths.present == actualSeqLengthsKv.present, "the two length lists go together");
  require(release() > Release::kMarch || actualSeqLengths.present, "both length lists are needed");
  require_dtype(query, {ACL_FLOAT16, ACL_BF16, chip() == k950 ? ACL_FLOAT8_E4M3FN : ACL_BF16});
  const bool fp8 = query.dtype == ACL_FLOAT8_E4M3FN;
  require(quantMode == fp8, "quantMode must be 1 for FP8 and 0 otherwise");
  require(chip() == k950 ? innerPrecise == 4 : innerPrecise == 0 || (innerPrecise == 1 && query.dtype == ACL_FLOAT16),
          "no kernel for this innerPrecise");
  const Operands all = operands(query, key, value, attentionOut, qInputLayout, kvInputLayout, numKeyValueHeads,
                                actualSeqLengths.values, actualSeqLengthsKv.values, blockShape.values);
  const int64_t batch = all.q.items();
  for (const MaybeInts& list : {actualSeqLengths, actualSeqLengthsKv}) {
    require(!list.present || std::ssize(list.values) == batch, "a length list must have one entry per batch item");
  }
  const int64_t rows = blockSparseMask.size(2), columns = blockSparseMask.size(3);
  require_form(blockSparseMask, ACL_INT8, {batch, all.q.heads(), rows, columns});
  require(rows == ceil_div(all.q.capacity(), all.query_block) && columns == ceil_div(all.k.capacity(), all.key_block),
          "blockSparseMask must have exactly the blocks of the longest sequences");
  for (const Tensor& scale : {qDequantScale, kDequantScale, vDequantScale}) {
    require(scale.present == fp8, "the three scales go with FP8, and only with it");
  }
  require_form(qDequantScale, ACL_FLOAT, {batch, all.q.heads(), rows, 1});
  require_form(kDequantScale, ACL_FLOAT, {batch, numKeyValueHeads, columns, 1});
  require_form(vDequantScale, ACL_FLOAT, {batch, numKeyValueHeads, columns, 1});
  require(softmaxLseFlag == 0 || (softmaxLseFlag == 1 && softmaxLse), "softmaxLseFlag must be 0, or 1 with an output");
  if (softmaxLseFlag) require_form(softmaxLse, ACL_FLOAT, with_tail(query, 1, {1}));

  return [=] {
    for_each_head(all.q, all.k, all.v, all.out, [&](Head& head) {
      if (fp8) {
        dequantise(head.q, qDequantScale, head.b, head.h, all.query_block);
        dequantise(head.k, kDequantScale, head.b, head.key_head, all.key_block);
        dequantise(head.v, vDequantScale, head.b, head.key_head, all.key_block);
      }
      const Tensor lse =
          softmaxLseFlag ? Batch(softmaxLse, qInputLayout, 0, actualSeqLengths.values).head(head.b, head.h) : Tensor{};
      for (int64_t i = 0; i < std::ssize(head.q); ++i) {
        Shape blocks;
        for (int64_t block = 0; block < ceil_div(head.k.size(), all.key_block); ++block) {
          if (blockSparseMask.at({head.b, head.h, i / all.query_block, block}) != 0) blocks.push_back(block);
        }
        if (blocks.empty()) continue;
        const Softmax softmax = head.attend(i, scaleValue, blocks, all.key_block, INT64_MAX);
        head.out.set_row({i}, softmax.mean());
        if (lse) lse.set({i, 0}, softmax.log_sum_exp());
      }
    });
  };
}

ACLNN_OPERATOR(aclnnBlockSparseAttentionV2, kBlockSparse, (In, query), (In, key), (In, value),
               (MaybeIn, blockSparseMask), (MaybeIn, attenMask), (MaybeInts, blockShape), (MaybeInts, actualSeqLengths),
               (MaybeInts, actualSeqLengthsKv), (MaybeIn, blockTable), (MaybeIn, qDequantScale),
               (MaybeIn, kDequantScale), (MaybeIn, vDequantScale), (Text, qInputLayout), (Text, kvInputLayout),
               (int64_t, numKeyValueHeads), (int64_t, maskType), (double, scaleValue), (int64_t, innerPrecise),
               (int64_t, blockSize), (int64_t, preTokens), (int64_t, nextTokens), (int64_t, softmaxLseFlag),
               (Out, attentionOut), (MaybeOut, softmaxLse)) {
  return plan_aclnnBlockSparseAttentionV3(query, key, value, blockSparseMask, attenMask, blockShape, actualSeqLengths,
                                          actualSeqLengthsKv, blockTable, qDequantScale, kDequantScale, vDequantScale,
                                          {}, qInputLayout, kvInputLayout, numKeyValueHeads, maskType, scaleValue,
                                          innerPrecise, blockSize, preTokens, nextTokens, softmaxLseFlag,
                                          query.dtype == ACL_FLOAT8_E4M3FN, 0, attentionOut, softmaxLse);
}

ACLNN_OPERATOR(aclnnBlockSparseAttention, kBlockSparse, (In, query), (In, key), (In, value), (MaybeIn, blockSparseMask),
               (MaybeIn, attenMask), (MaybeInts, blockShape), (MaybeInts, actualSeqLengths),
               (MaybeInts, actualSeqLengthsKv), (MaybeIn, blockTable), (Text, qInputLayout), (Text, kvInputLayout),
               (int64_t, numKeyValueHeads), (int64_t, maskType), (double, scaleValue), (int64_t, innerPrecise),
               (int64_t, blockSize), (int64_t, preTokens), (int64_t, nextTokens), (int64_t, softmaxLseFlag),
               (Out, attentionOut), (MaybeOut, softmaxLse)) {
  return plan_aclnnBlockSparseAttentionV2(query, key, value, blockSparseMask, attenMask, blockShape, actualSeqLengths,
                                          actualSeqLengthsKv, blockTable, {}, {}, {}, qInputLayout, kvInputLayout,
                                          numKeyValueHeads, maskType, scaleValue, innerPrecise, blockSize, preTokens,
                                          nextTokens, softmaxLseFlag, attentionOut, softmaxLse);
}
