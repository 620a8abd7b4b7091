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

template <class T>
T read(const void* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

inline double widen(bf16 bits) {
  const std::uint32_t word = std::uint32_t{bits} << 16;
  return read<float>(&word);
}

inline double from_e4m3(std::uint8_t bits) {
  const int exponent = bits >> 3 & 15, fraction = bits & 7;
  return (bits & 128 ? -1 : 1) * std::ldexp(exponent ? 8 + fraction : 2 * fraction, exponent - 10);
}

// A page holds all its keys, and then their scales.
inline std::vector<double> index_key(const Request& request, std::int32_t token) {
  const std::int64_t slot = request.slot(token), row = slot % kPageSize;
  const std::uint8_t* page = request.cache.index_keys.data<std::uint8_t>() + (slot - row) * kIndexBytes;
  const float scale = read<float>(page + kPageSize * kIndexSize + 4 * row);
  std::vector<double> key;
  for (int at = 0; at < kIndexSize; at++) key.push_back(scale * from_e4m3(page[row * kIndexSize + at]));
  return key;
}

// A row holds the latent, a scale for each 128 of its channels, and the rotated channels in bf16.
inline std::vector<double> latent_row(const Request& request, std::int32_t token) {
  const std::uint8_t* bytes = request.cache.latents.data<std::uint8_t>() + request.slot(token) * kLatentBytes;
  std::vector<double> row;
  for (int at = 0; at < kLatentSize; at++)
    row.push_back(read<float>(bytes + kLatentSize + at / 128 * 4) * from_e4m3(bytes[at]));
  for (int at = 0; at < kRopeSize; at++) row.push_back(widen(read<bf16>(bytes + kLatentSize + 16 + 2 * at)));
  return row;
}

inline double dot(const bf16* a, const double* b, int size) {
  double sum = 0;
  for (int at = 0; at < size; at++) sum += widen(a[at]) * b[at];
  return sum;
}

// The newest latent row is normalised and rotated, to within a rounding to bf16 and one to e4m3.
inline void check_written(const Request& request) {
  const std::int32_t token = request.tokens() - 1;
  const bf16* given = request.step->latent.data<bf16>();
  const std::vector<double> stored = latent_row(request, token);
  double squares = 0;
  for (int at = 0; at < kLatentSize; at++) squares += widen(given[at]) * widen(given[at]);
  for (int at = 0; at < kLatentSize + kRopeSize; at++) {
    double wanted = widen(given[at]) / std::sqrt(squares / kLatentSize);
    if (at >= kLatentSize) {
      const double turn = angle(token, (at - kLatentSize) / 2);
      wanted = widen(given[at]) * std::cos(turn) + (at % 2 ? 1 : -1) * widen(given[at ^ 1]) * std::sin(turn);
    }
    require(std::abs(stored[at] - wanted) <= std::abs(wanted) / 15 + 1e-6, "a cached row differs from the reference");
  }
}

// Gives the picked tokens. Scores within f32's error of each other may come in either order.
inline std::vector<std::int32_t> check_selection(const Request& request) {
  std::vector<double> scores(request.tokens());
  double largest = 0;
  for (std::int32_t token = 0; token < request.tokens(); token++) {
    const std::vector<double> key = index_key(request, token);
    for (int head = 0; head < kIndexHeads; head++) {
      const double logit = dot(request.step->index_query.data<bf16>() + head * kIndexSize, key.data(), kIndexSize);
      scores[token] += widen(request.step->index_weights.data<bf16>()[head]) * std::max(logit, 0.0);
    }
    largest = std::max(largest, std::abs(scores[token]));
  }
  std::vector<double> best = scores;
  std::sort(best.rbegin(), best.rend());

  const std::int32_t *picks = request.step->picked[0].data<std::int32_t>(), count = std::min(request.tokens(), kTopK);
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
  std::vector<std::vector<double>> rows;
  for (const std::int32_t token : picks) rows.push_back(latent_row(request, token));
  for (int head = 0; head < kHeads; head++) {
    const bf16* query = request.step->query.data<bf16>() + head * kLatentSize;
    const bf16* rope_query = request.step->rope_query.data<bf16>() + head * kRopeSize;
    std::vector<double> sums(kLatentSize);
    double total = 0, largest = 0;
    for (const std::vector<double>& row : rows) {
      const double *latent = row.data(), *rope = latent + kLatentSize;
      const double weight = std::exp(kScale * (dot(query, latent, kLatentSize) + dot(rope_query, rope, kRopeSize)));
      total += weight;
      for (int at = 0; at < kLatentSize; at++) sums[at] += weight * latent[at];
    }
    for (const double sum : sums) largest = std::max(largest, std::abs(sum / total));
    const bf16* ours = request.step->attended[0].data<bf16>() + head * kLatentSize;
    for (int at = 0; at < kLatentSize; at++) {
      // One bf16 unit in the last place, at the row's scale.
      require(std::abs(widen(ours[at]) - sums[at] / total) <= largest / 128, "attention differs from the reference");
    }
  }
}

inline void check_step(const Request& request) {
  check_written(request);
  check_attention(request, check_selection(request));
}
