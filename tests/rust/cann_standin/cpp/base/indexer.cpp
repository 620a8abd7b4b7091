#include "base/indexer.h"

#include <bit>
#include <map>
#include <numeric>

#include "base/softmax.h"

namespace standin {
namespace {

constexpr int64_t kHeadSize = 128;
constexpr int64_t kLongestForGradient = 128 * 1024;

bool ranks_higher(float a, float b) { return std::isnan(a) ? !std::isnan(b) : a > b; }

}  // namespace

void require_no_window(int64_t pre_tokens, int64_t next_tokens) {
  require(pre_tokens == INT64_MAX && next_tokens == INT64_MAX, "preTokens and nextTokens must be INT64_MAX");
}

Indexer Indexer::from_lengths(IndexerBuild build, const Tensor& query, const Tensor& key, const Tensor& weights,
                              const Tensor& query_lengths, const Tensor& key_lengths, const Tensor& table,
                              const Text& query_layout, const Text& key_layout, int64_t count, int64_t mode) {
  return {.build = build,
          .query = query,
          .key = key,
          .weights = weights,
          .queries = Sequences::from_lengths(parse_layout(query_layout, "PA_BSND"), query, query_lengths, {}),
          .keys = Sequences::from_lengths(parse_layout(key_layout, "PA_BSND"), key, key_lengths, table),
          .count = count,
          .mode = mode};
}

void Indexer::validate() const {
  require_layout_pair(queries.layout, keys.layout);
  require(queries.batch == keys.batch, "query and key have different batch sizes");
  require(query.size(-1) == kHeadSize, "the head size must be 128");
  require_form(key, query.dtype, with_tail(key, 2, {1, kHeadSize}));
  require(mode == 0 || mode == 3, "the sparse mode must be 0 or 3");
  require(ratio >= 1 && ratio <= 128, "cmpRatio must be in 1..128");
  require_form(residual, ACL_INT32, {keys.batch});

  const int64_t heads = query.size(-2);
  const bool on_950 = chip() == k950;
  const bool small_count = count >= 1 && count <= 2048;
  const bool large_count =
      count > 2048 && count <= 8192 && (count % 1024 == 0 || (build == IndexerBuild::kV2 && on_950));
  const bool is_early = build == IndexerBuild::kVendor || release() == Release::kJanuary;
  require(small_count || (large_count && !is_early), "this build has no kernel for the count");
  require(heads <= 64, "there are at most 64 query heads");
  require(build != IndexerBuild::kVendor || heads == 64, "there must be 64 query heads");
  if (build == IndexerBuild::kStock && on_950) {
    require(heads == 64 || (heads <= 32 && heads % 8 == 0), "there must be 8, 16, 24, 32 or 64 query heads");
  }
  if (key_scale) return validate_quantised();
  require_dtype(query, {ACL_FLOAT16, ACL_BF16});
  const bool f32_weights = build == IndexerBuild::kV2 || (!is_early && !on_950 && weights.dtype == ACL_FLOAT);
  require_form(weights, f32_weights ? ACL_FLOAT : query.dtype, with_tail(query, 1, {}));
}

void Indexer::validate_quantised() const {
  const bool on_950 = chip() == k950, is_v2 = build == IndexerBuild::kV2;
  require_dtype(query, {ACL_INT8, on_950 ? ACL_FLOAT8_E4M3FN : ACL_INT8});
  require(count <= 2048 || (is_v2 && on_950), "no quantised kernel for the count");
  require(!is_v2 || on_950 || (keys.table && query.size(-2) == 64 && std::has_single_bit<uint64_t>(ratio)),
          "this chip needs pages, 64 heads and a power of two");
  const bool all_f16 = query.dtype == ACL_INT8 || (!is_v2 && weights.dtype == ACL_FLOAT16);
  require_form(weights, all_f16 ? ACL_FLOAT16 : is_v2 ? ACL_FLOAT : ACL_BF16, with_tail(query, 1, {}));
  require_form(query_scale, all_f16 ? ACL_FLOAT16 : ACL_FLOAT, weights.shape);
  require_form(key_scale, query_scale.dtype, with_tail(key, 1, {}));
  for (const Tensor& cache : {key, key_scale}) {
    require(cache[0].strides == cache[0].reshaped(cache[0].shape).strides, "an inner stride is not the dense one");
    require(cache.contiguous() || on_950 || !is_v2, "this chip takes no padded pages");
  }
}

int64_t Indexer::visible_keys(int64_t b, int64_t i) const {
  int64_t tokens = keys.length(key, b);
  if (!lengths_are_tokens) tokens *= ratio;
  if (residual) tokens += residual.integer({b});
  if (mode == 3) tokens -= queries.length(query, b) - 1 - i;
  return std::max<int64_t>(tokens, 0) / ratio;
}

Row Indexer::stored_key(int64_t b, int64_t j) const {
  if (lengths_are_tokens && keys.layout == Layout::kPacked) return key.row({keys.start(b) / ratio + j, 0});
  return keys.key(key, b, j);
}

// Packed rows past the last sequence stay unwritten.
Kernel Indexer::forward(const Tensor& indices, const Tensor& values) const {
  validate();
  require_form(indices, ACL_INT32, with_tail(query, 2, {1, count}));
  require_form(values, key_scale ? ACL_BF16 : build == IndexerBuild::kV2 ? ACL_FLOAT : query.dtype, indices.shape);
  return [*this, indices, values] {
    for (int64_t b = 0; b < queries.batch; ++b) {
      const Tensor q = queries.rows(query, b), w = queries.rows(weights, b);
      require(queries.length(query, b) <= q.size(0), "a query length exceeds the tensor");
      std::vector<Row> k;
      for (int64_t i = 0; i < q.size(0); ++i) {
        const size_t visible = i < queries.length(query, b) ? visible_keys(b, i) : 0;
        while (k.size() < visible) k.push_back(stored_key(b, k.size()));
        Row scores(visible);
        for (int64_t h = 0; h < q.size(1); ++h) {
          const Row head = q.row({i, h});
          const double weight = w.at({i, h}) * (query_scale ? queries.rows(query_scale, b).at({i, h}) : 1);
          for (size_t j = 0; j < visible; ++j) scores[j] += weight * std::max(dot(head, k[j]), 0.0);
        }
        for (size_t j = 0; j < visible && key_scale; ++j) {
          Tensor column = key_scale;
          column.shape.push_back(1);
          column.strides.push_back(1);
          scores[j] *= keys.key(column, b, j)[0];
        }
        Shape order(visible);
        std::iota(order.begin(), order.end(), 0);
        std::stable_sort(order.begin(), order.end(),
                         [&](auto x, auto y) { return ranks_higher(scores[x], scores[y]); });
        Row picked(count, -1), picked_scores(count, -INFINITY);
        for (size_t slot = 0; slot < std::min<size_t>(count, visible); ++slot) {
          picked[slot] = order[slot];
          picked_scores[slot] = scores[order[slot]];
        }
        queries.rows(indices, b).set_row({i, 0}, picked);
        if (values) queries.rows(values, b).set_row({i, 0}, picked_scores);
      }
    }
  };
}

// The kernel trusts the slots that its mask says are filled, so a -1 there is a fault. Rows that select nothing and
// keys that nothing selects stay unwritten.
Kernel Indexer::backward(const Tensor& dy, const Tensor& indices, const Tensor& dq, const Tensor& dk,
                         const Tensor& dw) const {
  validate();
  require(count == 2048, "the gradient needs 2048 indices a row");
  require(key.size(-3) >= count, "the gradient needs at least 2048 keys");
  require(keys.batch <= 1024, "the batch is at most 1024");
  if (keys.layout == Layout::kPadded) {
    require(std::max(query.size(1), key.size(1)) <= kLongestForGradient, "lengths are at most 128K");
  }
  require_dtype(indices, {ACL_INT32});
  for (const Tensor& tensor : {dy, weights}) require_dtype(tensor, {query.dtype});
  require_form(dq, query.dtype, query.shape);
  require_form(dk, key.dtype, key.shape);
  require_form(dw, weights.dtype, weights.shape);
  Indexer self = *this;
  self.queries.lengths = self.keys.lengths = {};  // The padded layout ignores its lengths.
  const Shape flat = with_tail(query, 2, {count});
  return [=, dy = dy.reshaped(flat), indices = indices.reshaped(flat)] {
    const Sequences& queries = self.queries;
    for (int64_t b = 0; b < queries.batch; ++b) {
      const Tensor q = queries.rows(self.query, b), w = queries.rows(self.weights, b);
      std::map<int64_t, Row> key_gradients;
      for (int64_t i = 0; i < q.size(0); ++i) {
        const int64_t filled = self.mode == 0 ? self.count : std::min(self.count, self.visible_keys(b, i));
        if (filled == 0) continue;
        const Row picked = queries.rows(indices, b).row({i}), upstream = queries.rows(dy, b).row({i});
        std::vector<Row> k;
        for (int64_t slot = 0; slot < filled; ++slot) k.push_back(self.stored_key(b, picked[slot]));
        for (int64_t h = 0; h < q.size(1); ++h) {
          const Row head = q.row({i, h});
          const double weight = w.at({i, h});
          Row head_gradient(kHeadSize);
          double weight_gradient = 0;
          for (int64_t slot = 0; slot < filled; ++slot) {
            const double z = dot(head, k[slot]);
            if (z <= 0) continue;
            add_scaled(head_gradient, upstream[slot] * weight, k[slot]);
            add_scaled(key_gradients.try_emplace(picked[slot], kHeadSize).first->second, upstream[slot] * weight, head);
            weight_gradient += upstream[slot] * z;
          }
          queries.rows(dq, b).set_row({i, h}, head_gradient);
          queries.rows(dw, b).set({i, h}, weight_gradient);
        }
      }
      for (const auto& [j, gradient] : key_gradients) self.keys.rows(dk, b).set_row({j, 0}, gradient);
    }
  };
}

}  // namespace standin
