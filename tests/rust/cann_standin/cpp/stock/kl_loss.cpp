// The indexer's KL loss, sparse and dense. Packed rows past the last sequence stay unwritten.
#include <bit>
#include <numeric>

#include "base/indexer.h"
#include "base/sequences.h"
#include "base/softmax.h"

using namespace standin;

namespace {

constexpr Entry kEntry{"stock", kA2A3And950};
constexpr Entry kWithSinks{.package = "stock", .chips = k950, .type = "SparseLightningIndexerGradKLLoss"};

struct Indexing {
  Tensor query, key, weights;
  Shape query_ends, key_ends;
  Text layout;
  int64_t mode, pre_tokens, next_tokens;

  void check() const {
    require_no_window(pre_tokens, next_tokens);
    require(mode == 3, "sparseMode must be 3");
    require(layout == (query.rank() == 3 ? "TND" : "BSND"), "a tensor's rank does not fit its layout");
    require(query_ends.size() == key_ends.size() && query_ends.empty() == (layout == "BSND"), "lengths go with TND");
    const int64_t heads = query.size(-2);
    require(heads >= 8 && 64 % heads == 0 && query.size(-1) == 128, "no kernel for these index heads");
    require_dtype(query, {ACL_FLOAT16, ACL_BF16});
    require_form(key, query.dtype, with_tail(key, 2, {1, 128}));
    require_form(weights, weights.dtype == ACL_FLOAT ? ACL_FLOAT : query.dtype, with_tail(query, 1, {}));
  }

  int64_t batch() const { return layout == "TND" ? std::ssize(query_ends) : query.size(0); }

  /// Sequence `b` of a tensor that has a row for each query, or else for each key.
  Tensor rows(const Tensor& tensor, int64_t b, bool of_keys = false) const {
    if (layout != "TND") return tensor[b];
    const Shape& ends = of_keys ? key_ends : query_ends;
    return tensor.narrowed(b ? ends[b - 1] : 0, ends[b] - (b ? ends[b - 1] : 0));
  }

  int64_t visible(int64_t b, int64_t i) const {
    const int64_t earlier = rows(key, b, true).size(0) - rows(query, b).size(0);
    require(earlier >= 0, "a sequence has more queries than keys");
    return earlier + i + 1;
  }

  /// By head.
  Row dots(int64_t b, int64_t i, int64_t j) const {
    Row all;
    const Row row = rows(key, b, true).row({j, 0});
    for (int64_t h = 0; h < query.size(-2); ++h) all.push_back(std::max(dot(rows(query, b).row({i, h}), row), 0.0));
    return all;
  }

  double score(int64_t b, int64_t i, int64_t j) const { return dot(dots(b, i, j), rows(weights, b).row({i})); }

  Softmax softmax(int64_t b, int64_t i, const Shape& keys) const {
    Softmax all(0);
    for (int64_t j : keys) all.add(score(b, i, j), {});
    return all;
  }

  Shape all_visible(int64_t b, int64_t i) const {
    Shape keys(visible(b, i));
    std::iota(keys.begin(), keys.end(), 0);
    return keys;
  }

  Tensor by_token(const Tensor& statistic) const {
    require_form(statistic, ACL_FLOAT, with_tail(query, 3, {1, query.size(-3)}));
    return statistic.reshaped(with_tail(query, 2, {}));
  }
};

struct Loss {
  Indexing index;
  Tensor query, key, indices, max, sum, index_max, index_sum, query_rope, key_rope, sinks;
  double scale;
  Tensor d_query, d_key, d_weights, loss;

  Kernel plan() const {
    index.check();
    const int64_t heads = query.size(-2), size = indices ? 512 : 128, key_heads = indices ? 1 : heads;
    require(query.size(-3) <= key.size(-3), "query has more rows than key");
    require(heads >= 32 && 128 % heads == 0, "no kernel for this number of heads");
    require_form(query, index.query.dtype, with_tail(index.query, 2, {heads, size}));
    require_form(key, query.dtype, with_tail(index.key, 2, {key_heads, size}));
    require_form(query_rope, query.dtype, with_tail(query, 1, {64}));
    require_form(key_rope, query.dtype, with_tail(key, 1, {64}));
    for (const Tensor& each : {max, sum})
      require_form(each, ACL_FLOAT, with_tail(query, 3, {key_heads, query.size(-3), heads / key_heads}));
    require(!indices || (indices.size(-1) % 1024 == 0 && indices.size(-1) <= 8192), "no kernel for this top-k");
    require_dtype(indices, {ACL_INT32});
    require_form(sinks, ACL_FLOAT, {heads});
    require_form(d_query, query.dtype, index.query.shape);
    require_form(d_key, query.dtype, index.key.shape);
    require_form(d_weights, index.weights.dtype, index.weights.shape);
    require_form(loss, ACL_FLOAT, {1});
    return [*this] {
      double total = 0;
      for (int64_t b = 0; b < index.batch(); ++b) {
        const Tensor keys = index.rows(d_key, b, true);
        std::vector<Row> key_sums(keys.size(0), Row(128));
        for (int64_t i = 0; i < index.rows(query, b).size(0); ++i) total += add_row(b, i, key_sums);
        for (int64_t j = 0; j < keys.size(0); ++j) keys.set_row({j, 0}, key_sums[j]);
      }
      loss.set({0}, total);
    };
  }

  /// The kernel does not look for -1: it takes as many slots as the token sees keys.
  Shape listed(int64_t b, int64_t i) const {
    if (!indices) return index.all_visible(b, i);
    const Row slots = index.rows(indices, b).row({i, 0});
    return Shape(slots.begin(), slots.begin() + std::min<int64_t>(index.visible(b, i), slots.size()));
  }

  double target(int64_t b, int64_t i, int64_t j) const {
    const int64_t heads = query.size(-2), group = heads / key.size(-2);
    double mean = 0;
    for (int64_t h = 0; h < heads; ++h) {
      const auto product = [&](const Tensor& left, const Tensor& right) {
        return left ? dot(index.rows(left, b).row({i, h}), index.rows(right, b, true).row({j, h / group})) : 0;
      };
      const auto own = [&](const Tensor& all) {
        return index.rows(all.transposed(all.rank() - 3, all.rank() - 2), b).at({i, h / group, h % group});
      };
      mean += std::exp(scale * (product(query, key) + product(query_rope, key_rope)) - own(max)) / own(sum) / heads;
    }
    return mean;
  }

  double add_row(int64_t b, int64_t i, std::vector<Row>& key_sums) const {
    const Shape keys = listed(b, i);
    Row p;
    for (int64_t j : keys) p.push_back(target(b, i, j));
    if (sinks) p = scaled(p, 1 / std::accumulate(p.begin(), p.end(), 0.0));
    const auto given = [&](const Tensor& statistic) { return index.rows(index.by_token(statistic), b).at({i}); };
    const double lse =
        indices ? index.softmax(b, i, keys).log_sum_exp() : given(index_max) + std::log(given(index_sum));
    const Row weights = index.rows(index.weights, b).row({i});
    std::vector<Row> query_sums(weights.size(), Row(128));
    Row weight_sums(weights.size());
    double total = 0;
    for (size_t at = 0; at < keys.size(); ++at) {
      const Row dots = index.dots(b, i, keys[at]);
      const double y = std::exp(dot(dots, weights) - lse);
      total += p[at] * std::log(std::max(p[at], 1e-8) / std::max(y, 1e-8));
      add_scaled(weight_sums, y - p[at], dots);
      for (int64_t h = 0; h < std::ssize(weights); ++h) {
        const double slope = dots[h] > 0 ? weights[h] * (y - p[at]) : 0;
        add_scaled(query_sums[h], slope, index.rows(index.key, b, true).row({keys[at], 0}));
        add_scaled(key_sums[keys[at]], slope, index.rows(index.query, b).row({i, h}));
      }
    }
    for (int64_t h = 0; h < std::ssize(weights); ++h) index.rows(d_query, b).set_row({i, h}, query_sums[h]);
    index.rows(d_weights, b).set_row({i}, weight_sums);
    return total;
  }
};

}  // namespace

ACLNN_OPERATOR(aclnnSparseLightningIndexerGradKLLossV2, kWithSinks, (In, query), (In, key), (In, queryIndex),
               (In, keyIndex), (In, weights), (In, sparseIndices), (In, softmaxMax), (In, softmaxSum),
               (MaybeIn, queryRope), (MaybeIn, keyRope), (MaybeInts, actualSeqLengthsQuery),
               (MaybeInts, actualSeqLengthsKey), (MaybeIn, sinks), (double, scaleValue), (Text, layout),
               (int64_t, sparseMode), (int64_t, preTokens), (int64_t, nextTokens), (bool, deterministic),
               (Out, dQueryIndex), (Out, dKeyIndex), (Out, dWeights), (Out, loss)) {
  require(queryRope && keyRope, "queryRope and keyRope are needed, though the prototype calls them optional");
  const Indexing index(queryIndex, keyIndex, weights, actualSeqLengthsQuery.values, actualSeqLengthsKey.values, layout,
                       sparseMode, preTokens, nextTokens);
  return Loss(index, query, key, sparseIndices, softmaxMax, softmaxSum, Tensor{}, Tensor{}, queryRope, keyRope, sinks,
              scaleValue, dQueryIndex, dKeyIndex, dWeights, loss)
      .plan();
}

ACLNN_OPERATOR(aclnnSparseLightningIndexerGradKLLoss, kEntry, (In, query), (In, key), (In, queryIndex), (In, keyIndex),
               (In, weights), (In, sparseIndices), (In, softmaxMax), (In, softmaxSum), (MaybeIn, queryRope),
               (MaybeIn, keyRope), (MaybeInts, actualSeqLengthsQuery), (MaybeInts, actualSeqLengthsKey),
               (double, scaleValue), (Text, layout), (int64_t, sparseMode), (int64_t, preTokens), (int64_t, nextTokens),
               (bool, deterministic), (Out, dQueryIndex), (Out, dKeyIndex), (Out, dWeights), (Out, loss)) {
  return plan_aclnnSparseLightningIndexerGradKLLossV2(
      query, key, queryIndex, keyIndex, weights, sparseIndices, softmaxMax, softmaxSum, queryRope, keyRope,
      actualSeqLengthsQuery, actualSeqLengthsKey, {}, scaleValue, layout, sparseMode, preTokens, nextTokens,
      deterministic, dQueryIndex, dKeyIndex, dWeights, loss);
}

ACLNN_OPERATOR(aclnnDenseLightningIndexerGradKLLoss, kEntry, (In, query), (In, key), (In, queryIndex), (In, keyIndex),
               (In, weights), (In, softmaxMax), (In, softmaxSum), (In, softmaxMaxIndex), (In, softmaxSumIndex),
               (MaybeIn, queryRope), (MaybeIn, keyRope), (MaybeInts, actualSeqLengthsQuery),
               (MaybeInts, actualSeqLengthsKey), (double, scaleValue), (Text, layout), (int64_t, sparseMode),
               (int64_t, preTokens), (int64_t, nextTokens), (Out, dQueryIndex), (Out, dKeyIndex), (Out, dWeights),
               (Out, loss)) {
  const Indexing index(queryIndex, keyIndex, weights, actualSeqLengthsQuery.values, actualSeqLengthsKey.values, layout,
                       sparseMode, preTokens, nextTokens);
  return Loss(index, query, key, Tensor{}, softmaxMax, softmaxSum, softmaxMaxIndex, softmaxSumIndex, queryRope, keyRope,
              Tensor{}, scaleValue, dQueryIndex, dKeyIndex, dWeights, loss)
      .plan();
}

ACLNN_OPERATOR(aclnnDenseLightningIndexerSoftmaxLse, kEntry, (In, queryIndex), (In, keyIndex), (In, weights),
               (MaybeInts, actualSeqLengthsQuery), (MaybeInts, actualSeqLengthsKey), (Text, layout),
               (int64_t, sparseMode), (int64_t, preTokens), (int64_t, nextTokens), (Out, softmaxMax),
               (Out, softmaxSum)) {
  const Indexing index(queryIndex, keyIndex, weights, actualSeqLengthsQuery.values, actualSeqLengthsKey.values, layout,
                       sparseMode, preTokens, nextTokens);
  index.check();
  return [index, max = index.by_token(softmaxMax), sum = index.by_token(softmaxSum)] {
    for (int64_t b = 0; b < index.batch(); ++b) {
      for (int64_t i = 0; i < index.rows(max, b).size(0); ++i) {
        const Softmax softmax = index.softmax(b, i, index.all_visible(b, i));
        index.rows(max, b).set({i}, softmax.max());
        index.rows(sum, b).set({i}, softmax.sum());
      }
    }
  };
}
