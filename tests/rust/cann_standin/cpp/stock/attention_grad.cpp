// The backward passes of sparse flash and block-sparse attention. Rows that nothing reaches stay unwritten.
#include <bit>
#include <map>

#include "base/blocks.h"
#include "base/indexer.h"
#include "base/lists.h"
#include "base/sequences.h"

using namespace standin;

namespace {

constexpr Entry kEntry{"stock", kA2A3And950};
constexpr Entry kTilesLate{.package = "stock", .chips = kA2A3And950, .tiles_late = true};

/// One gradient tensor's rows, summed before they are rounded.
class Sums {
 public:
  void add(int64_t row, double factor, const Row& term) {
    add_scaled(rows_.try_emplace(row, term.size()).first->second, factor, term);
  }

  void write(const Tensor& matrix) const {
    for (const auto& [row, values] : rows_) matrix.set_row({row}, values);
  }

 private:
  std::map<int64_t, Row> rows_;
};

Tensor only_head(const Tensor& rows) { return rows.transposed(0, 1)[0]; }

}  // namespace

ACLNN_OPERATOR(aclnnSparseFlashAttentionGrad, kEntry, (In, query), (In, key), (MaybeIn, value), (In, sparseIndices),
               (In, dOut), (In, out), (In, softmaxMax), (In, softmaxSum), (MaybeIn, actualSeqLengthsQuery),
               (MaybeIn, actualSeqLengthsKv), (MaybeIn, queryRope), (MaybeIn, keyRope), (double, scaleValue),
               (int64_t, sparseBlockSize), (Text, layout), (int64_t, sparseMode), (int64_t, preTokens),
               (int64_t, nextTokens), (bool, deterministic), (Out, dQuery), (Out, dKey), (MaybeOut, dValue),
               (MaybeOut, dQueryRope), (MaybeOut, dKeyRope)) {
  require_no_window(preTokens, nextTokens);
  require(value && dValue, "a null value is not modelled: which release first takes one is unknown");
  require(layout == "TND" || !(actualSeqLengthsQuery || actualSeqLengthsKv), "lengths go with TND");
  const auto queries = Sequences::from_lengths(parse_layout(layout, "none"), query, actualSeqLengthsQuery, {});
  const auto keys = Sequences::from_lengths(queries.layout, key, actualSeqLengthsKv, {});
  const int64_t heads = query.size(-2), top_k = sparseIndices.size(-1), block = sparseBlockSize;
  require_dtype(query, {ACL_FLOAT16, ACL_BF16});
  for (const Tensor& each : std::initializer_list<Tensor>{query, dOut, out, dQuery})
    require_form(each, query.dtype, with_tail(query, 1, {512}));
  for (const Tensor& each : std::initializer_list<Tensor>{key, value, dKey, dValue})
    require_form(each, query.dtype, with_tail(key, 2, {1, 512}));
  require_form(queryRope, query.dtype, with_tail(query, 1, {64}));
  require_form(keyRope, query.dtype, with_tail(key, 1, {64}));
  require_form(dQueryRope, query.dtype, queryRope ? queryRope.shape : Shape{0});
  require_form(dKeyRope, query.dtype, keyRope ? keyRope.shape : Shape{0});
  require_form(sparseIndices, ACL_INT32, with_tail(query, 2, {1, top_k}));
  require(top_k % 1024 == 0 && top_k <= 8192, "the top-k must be a multiple of 1024 up to 8192");
  require(heads <= 128 && (std::has_single_bit<uint64_t>(heads) || (chip() == k950 && 48 % heads == 0)),
          "no kernel for this number of heads");
  require(block == 1 || (chip() != k950 && block >= 8 && 64 % block == 0), "no kernel for this sparseBlockSize");
  for (const Tensor& each : {softmaxMax, softmaxSum})
    require_form(each, ACL_FLOAT, with_tail(query, 3, {1, query.size(-3), heads}));

  return [=] {
    const Tensor max = softmaxMax.reshaped(with_tail(query, 1, {})), sum = softmaxSum.reshaped(max.shape);
    for (int64_t b = 0; b < queries.batch; ++b) {
      Sums dk, dv, dk_rope;
      const int64_t tokens = queries.length(query, b);
      for (int64_t i = 0; i < tokens; ++i) {
        const int64_t limit = keys.length(key, b) - (sparseMode == 3 ? tokens - 1 - i : 0);
        const auto own = [&](const Tensor& tensor) { return queries.rows(tensor, b)[i]; };
        Sums dq, dq_rope;
        const auto listed = listed_keys(own(sparseIndices).row({0}), block, limit, false);
        require(listed.has_value(), "a slot without a visible key was gathered");
        for (int64_t j : *listed) {
          const Row k = keys.key(key, b, j), k_rope = keyRope ? keys.key(keyRope, b, j) : Row{};
          for (int64_t h = 0; h < heads; ++h) {
            const Row q = own(query).row({h}), grad = own(dOut).row({h});
            const Row q_rope = queryRope ? own(queryRope).row({h}) : Row{};
            const double score = scaleValue * (dot(q, k) + dot(q_rope, k_rope));
            const double weight = std::exp(score - own(max).at({h})) / own(sum).at({h});
            const double slope = scaleValue * weight * (dot(grad, k) - dot(grad, own(out).row({h})));
            dq.add(h, slope, k), dq_rope.add(h, slope, k_rope);
            dk.add(j, slope, q), dk_rope.add(j, slope, q_rope), dv.add(j, weight, grad);
          }
        }
        dq.write(own(dQuery));
        if (queryRope) dq_rope.write(own(dQueryRope));
      }
      dk.write(only_head(keys.rows(dKey, b)));
      dv.write(only_head(keys.rows(dValue, b)));
      if (keyRope) dk_rope.write(only_head(keys.rows(dKeyRope, b)));
    }
  };
}

ACLNN_OPERATOR(aclnnBlockSparseAttentionGrad, kTilesLate, (In, dout), (In, query), (In, key), (In, value),
               (In, attentionOut), (In, softmaxLse), (In, blockSparseMask), (MaybeIn, attenMask),
               (MaybeInts, blockShape), (MaybeInts, actualSeqLengths), (MaybeInts, actualSeqLengthsKv),
               (Text, qInputLayout), (Text, kvInputLayout), (int64_t, numKeyValueHeads), (int64_t, maskType),
               (double, scaleValue), (int64_t, preTokens), (int64_t, nextTokens), (Out, dq), (Out, dk), (Out, dv)) {
  require_absent({attenMask});
  require(maskType == 0 && preTokens == INT32_MAX && nextTokens == INT32_MAX, "masks are not supported");
  require(qInputLayout == kvInputLayout && blockShape.values.size() == 2, "one layout and two block sizes are needed");
  if (chip() == k950) {
    require(blockShape.values[0] % 64 == 0 && blockShape.values[1] % 64 == 0, "blocks must be multiples of 64");
    require(!is_deterministic(), "there is no deterministic kernel");
  }
  require_dtype(query, {ACL_FLOAT16, ACL_BF16});
  for (const Tensor& each : std::initializer_list<Tensor>{query, dout, attentionOut, dq})
    require_form(each, query.dtype, with_tail(query, 1, {128}));
  for (const Tensor& each : std::initializer_list<Tensor>{key, value, dk, dv})
    require_form(each, query.dtype, with_tail(key, 1, {128}));
  require_form(softmaxLse, ACL_FLOAT, with_tail(query, 1, {1}));
  // The 950 silently ignores the lengths of a padded layout.
  const auto batch = [=](const Tensor& tensor, const MaybeInts& lengths) {
    return Batch(tensor, qInputLayout, 0, chip() == k950 && qInputLayout != "TND" ? Shape{} : lengths.values);
  };
  const Batch q = batch(query, actualSeqLengths), k = batch(key, actualSeqLengthsKv);
  require(k.heads() == numKeyValueHeads && (chip() == k950 || q.heads() == k.heads()), "no kernel for these heads");
  require_form(blockSparseMask, ACL_UINT8, {q.items(), q.heads(), blockSparseMask.size(2), blockSparseMask.size(3)});

  return [=] {
    const int64_t group = q.heads() / k.heads();
    for (int64_t b = 0; b < q.items(); ++b) {
      for (int64_t n = 0; n < k.heads(); ++n) {
        const auto of_keys = [&](const Tensor& tensor) { return batch(tensor, actualSeqLengthsKv).head(b, n); };
        const std::vector<Row> keys = read_rows(of_keys(key)), values = read_rows(of_keys(value));
        Sums key_sums, value_sums;
        for (int64_t h = n * group; h < (n + 1) * group; ++h) {
          const auto own = [&](const Tensor& tensor) { return batch(tensor, actualSeqLengths).head(b, h); };
          Sums query_sums;
          for (int64_t i = 0; i < q.length(b); ++i) {
            const Row row = own(query).row({i}), grad = own(dout).row({i});
            const double delta = dot(grad, own(attentionOut).row({i})), lse = own(softmaxLse).at({i, 0});
            for (int64_t j = 0; j < std::ssize(keys); ++j) {
              if (blockSparseMask.at({b, h, i / blockShape.values[0], j / blockShape.values[1]}) == 0) continue;
              const double weight = std::exp(scaleValue * dot(row, keys[j]) - lse);
              const double slope = scaleValue * weight * (dot(grad, values[j]) - delta);
              query_sums.add(i, slope, keys[j]), key_sums.add(j, slope, row), value_sums.add(j, weight, grad);
            }
          }
          query_sums.write(own(dq));
        }
        key_sums.write(of_keys(dk));
        value_sums.write(of_keys(dv));
      }
    }
  };
}
