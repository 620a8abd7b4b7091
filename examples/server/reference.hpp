// Checks a request's latest step against plain loops in double precision.

#pragma once

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <vector>

#include "request.hpp"

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::runtime_error(otherwise);
}

inline double dot(const bf16* a, const bf16* b, int size) {
  double sum = 0;
  for (int at = 0; at < size; at++) sum += double{widen(a[at])} * widen(b[at]);
  return sum;
}

// Gives the picked tokens. Scores within f32's error of each other may come in either order.
inline std::vector<std::int32_t> check_selection(const Request& request) {
  std::vector<double> scores(request.tokens());
  double largest = 0;
  for (std::int32_t token = 0; token < request.tokens(); token++) {
    const bf16* key = request.row(request.cache.index_keys, token);
    for (int head = 0; head < kIndexHeads; head++) {
      const double logit = dot(request.index_query.data<bf16>() + head * kIndexSize, key, kIndexSize);
      scores[token] += widen(request.index_weights.data<bf16>()[head]) * std::max(logit, 0.0);
    }
    largest = std::max(largest, std::abs(scores[token]));
  }
  std::vector<double> best = scores;
  std::sort(best.rbegin(), best.rend());

  const std::int32_t *picks = request.picked[0].data<std::int32_t>(), count = std::min(request.tokens(), kTopK);
  std::vector<bool> seen(scores.size());
  for (std::int32_t rank = 0; rank < count; rank++) {
    const std::int32_t token = picks[rank];
    require(token >= 0 && token < request.tokens() && !seen[token], "a pick is out of range or repeated");
    require(std::abs(scores[token] - best[rank]) <= 1e-5 * largest, "a pick has the wrong score for its rank");
    seen[token] = true;
  }
  require(std::all_of(picks + count, picks + kTopK, [](auto pick) { return pick == -1; }), "padding is not -1");
  return {picks, picks + count};
}

inline void check_attention(const Request& request, const std::vector<std::int32_t>& picks) {
  for (int head = 0; head < kHeads; head++) {
    const bf16* query = request.query.data<bf16>() + head * kLatentSize;
    const bf16* rope_query = request.rope_query.data<bf16>() + head * kRopeSize;
    std::vector<double> sums(kLatentSize);
    double total = 0, largest = 0;
    for (const std::int32_t token : picks) {
      const bf16 *latent = request.row(request.cache.latents, token),
                 *rope = request.row(request.cache.rope_keys, token);
      const double weight = std::exp(kScale * (dot(query, latent, kLatentSize) + dot(rope_query, rope, kRopeSize)));
      total += weight;
      for (int at = 0; at < kLatentSize; at++) sums[at] += weight * widen(latent[at]);
    }
    for (const double sum : sums) largest = std::max(largest, std::abs(sum / total));
    const bf16* ours = request.attended[0].data<bf16>() + head * kLatentSize;
    for (int at = 0; at < kLatentSize; at++) {
      // One bf16 unit in the last place, at the row's scale.
      require(std::abs(widen(ours[at]) - sums[at] / total) <= largest / 128, "attention differs from the reference");
    }
  }
}

inline void check_step(const Request& request) { check_attention(request, check_selection(request)); }
