#include "base/sparse_flash.h"

#include <bit>

#include "base/indexer.h"
#include "base/lists.h"
#include "base/softmax.h"

namespace standin {

constexpr int64_t kHeadSize = 512, kRopeSize = 64;

Kernel SparseFlash::plan() const {
  require_no_window(pre_tokens, next_tokens);
  const auto queries = Sequences::from_lengths(parse_layout(query_layout, "PA_BSND"), query, query_lengths, {});
  const auto keys = Sequences::from_lengths(parse_layout(key_layout, "PA_BSND"), key, key_lengths, table);
  require_layout_pair(queries.layout, keys.layout);
  require(queries.batch == keys.batch, "query and key have different batch sizes");
  require_dtype(query, {ACL_FLOAT16, ACL_BF16});
  require(query.size(-1) == kHeadSize, "the head size must be 512");
  require_form(key, query.dtype, with_tail(key, 2, {1, kHeadSize}));
  require_form(value, key.dtype, key.shape);
  require(query_rope && key_rope, "queryRope and keyRope are needed, though the prototype calls them optional");
  require_form(query_rope, query.dtype, with_tail(query, 1, {kRopeSize}));
  require_form(key_rope, query.dtype, with_tail(key, 1, {kRopeSize}));
  require_form(indices, ACL_INT32, with_tail(query, 2, {1, indices.size(-1)}));
  require(mode == 0 || mode == 3, "sparseMode must be 0 or 3");
  require(attention_mode == 2, "attentionMode must be 2");

  const int64_t heads = query.size(-2);
  const bool on_950 = chip() == k950;
  require(heads <= 128 && (on_950 || std::has_single_bit<uint64_t>(heads)), "no kernel for this number of heads");
  require(std::has_single_bit<uint64_t>(block) && block <= (on_950 ? 1 : 128), "no kernel for this sparseBlockSize");
  require(!table || key.size(1) % block == 0, "sparseBlockSize must divide the page size");
  require(!sinks || on_950, "this chip takes no sinks");
  require_form(sinks, ACL_FLOAT, {heads});

  require_form(out, query.dtype, query.shape);
  require(!statistics || !table, "statistics are returned for unpaged keys only");
  const Shape per_head =
      query.rank() == 4 ? Shape{query.size(0), 1, query.size(1), heads} : Shape{1, query.size(0), heads};
  for (const Tensor& statistic : {max, sum}) require_form(statistic, ACL_FLOAT, statistics ? per_head : Shape{0});

  // Packed rows past the last sequence stay unwritten.
  return [*this, queries, keys] {
    for (int64_t b = 0; b < queries.batch; ++b) {
      for (int64_t i = 0; i < queries.rows(query, b).size(0); ++i) attend(queries, keys, b, i);
    }
  };
}

// In this mode the kernel takes the key as the value too, whatever `value` holds.
void SparseFlash::attend(const Sequences& queries, const Sequences& keys, int64_t b, int64_t i) const {
  const int64_t later_queries = queries.length(query, b) - 1 - i;
  const int64_t limit = later_queries < 0 ? 0 : keys.length(key, b) - (mode == 3 ? later_queries : 0);
  std::vector<Row> k, k_rope;
  const auto listed = listed_keys(queries.rows(indices, b).row({i, 0}), block, limit, chip() != k950);
  for (int64_t j : listed.value_or(Shape{})) {
    k.push_back(keys.key(key, b, j));
    k_rope.push_back(keys.key(key_rope, b, j));
  }
  for (int64_t h = 0; h < query.size(-2); ++h) {
    const Row q = queries.rows(query, b).row({i, h});
    const Row q_rope = queries.rows(query_rope, b).row({i, h});
    Softmax softmax(kHeadSize, sinks && limit > 0 ? sinks.at({h}) : -INFINITY);
    if (!listed) softmax.add(kStale, Row(kHeadSize, kStale));
    for (size_t j = 0; j < k.size(); ++j) softmax.add(scale * (dot(q, k[j]) + dot(q_rope, k_rope[j])), k[j]);
    queries.rows(out, b).set_row({i, h}, softmax.mean());
    if (!statistics) continue;
    const Shape by_token = with_tail(query, 1, {});
    queries.rows(max.reshaped(by_token), b).set({i, h}, softmax.empty() ? 0 : softmax.max());
    queries.rows(sum.reshaped(by_token), b).set({i, h}, softmax.sum());
  }
}

}  // namespace standin
