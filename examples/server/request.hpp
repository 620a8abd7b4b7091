// One DeepSeek-V3.2 attention layer, decoding over a paged cache. Random numbers stand in for the model's projections.

#pragma once

#include <cstdint>
#include <cstring>
#include <mie_ops.hpp>
#include <random>
#include <utility>
#include <vector>

constexpr int kPageSize = 128;
constexpr int kIndexHeads = 64, kIndexSize = 128, kTopK = 2048;
// One rank's share of the 128 heads at 8-way tensor parallelism. The latent row is both key and value.
constexpr int kHeads = 16, kLatentSize = 512, kRopeSize = 64;
constexpr double kScale = 0.135;

using bf16 = std::uint16_t;

inline float widen(bf16 bits) {
  const std::uint32_t word = std::uint32_t{bits} << 16;
  float value;
  std::memcpy(&value, &word, sizeof value);
  return value;
}

// The rows that a token leaves behind, each [pages, page size, 1, size]. All requests share it.
struct Cache {
  explicit Cache(std::int64_t pages)
      : index_keys(mie::Tensor::zeros(mie::dtype::bf16, {pages, kPageSize, 1, kIndexSize})),
        latents(mie::Tensor::zeros(mie::dtype::bf16, {pages, kPageSize, 1, kLatentSize})),
        rope_keys(mie::Tensor::zeros(mie::dtype::bf16, {pages, kPageSize, 1, kRopeSize})) {}

  mie::Tensor index_keys, latents, rope_keys;
};

// A sequence and its pages. It writes only to those, so requests need no lock.
struct Request {
  Request(const Cache& shared, std::vector<std::int32_t> own_pages, unsigned seed)
      : cache(shared),
        pages(std::move(own_pages)),
        block_table(mie::Tensor::view(pages.data(), mie::dtype::i32, {1, static_cast<std::int64_t>(pages.size())})),
        random(seed) {
    indexer.query = index_query;
    indexer.key = cache.index_keys;
    indexer.weights = index_weights;
    indexer.actual_seq_lengths_key = length;
    indexer.block_table = block_table;
    indexer.selected_count = kTopK;
    picked = indexer.allocate();

    attention.query = query;
    attention.query_rope = rope_query;
    attention.key = attention.value = cache.latents;
    attention.key_rope = cache.rope_keys;
    attention.sparse_indices = picked[0];
    attention.actual_seq_lengths_kv = length;
    attention.block_table = block_table;
    attention.layout_kv = MIE_LAYOUT_PA_BSND;
    attention.scale_value = kScale;
    attended = attention.allocate();
  }

  std::int32_t tokens() const { return *length.data<std::int32_t>(); }

  bf16* row(const mie::Tensor& rows, std::int32_t token) const {
    const std::int64_t slot = std::int64_t{pages.at(token / kPageSize)} * kPageSize + token % kPageSize;
    return rows.data<bf16>() + slot * rows.shape().back();
  }

  // Stores one more token's rows.
  void append() {
    const std::int32_t token = (*length.data<std::int32_t>())++;
    for (const mie::Tensor* rows : {&cache.index_keys, &cache.latents, &cache.rope_keys}) {
      fill(row(*rows, token), rows->shape().back());
    }
  }

  // Makes the newest token's queries.
  void project() {
    for (const mie::Tensor* part : {&index_query, &index_weights, &query, &rope_query}) {
      fill(part->data<bf16>(), part->size());
    }
  }

  void attend(const mie::Context& context) {
    indexer.run(context, picked);
    attention.run(context, attended);
  }

  // Uniform in (-1, 1), cut to bf16.
  void fill(bf16* values, std::size_t count) {
    for (std::size_t at = 0; at < count; at++) {
      const float value = std::uniform_real_distribution<float>(-1, 1)(random);
      std::uint32_t word;
      std::memcpy(&word, &value, sizeof word);
      values[at] = static_cast<bf16>(word >> 16);
    }
  }

  const Cache& cache;
  std::vector<std::int32_t> pages;
  mie::Tensor block_table;
  std::minstd_rand random;

  mie::Tensor length = mie::Tensor::zeros(mie::dtype::i32, {1});
  mie::Tensor index_query = mie::Tensor::zeros(mie::dtype::bf16, {1, 1, kIndexHeads, kIndexSize});
  mie::Tensor index_weights = mie::Tensor::zeros(mie::dtype::bf16, {1, 1, kIndexHeads});
  mie::Tensor query = mie::Tensor::zeros(mie::dtype::bf16, {1, 1, kHeads, kLatentSize});
  mie::Tensor rope_query = mie::Tensor::zeros(mie::dtype::bf16, {1, 1, kHeads, kRopeSize});

  // Arguments and outputs are set up once. A step only changes the data that they point to.
  mie::NpuLightningIndexer indexer;
  mie::NpuSparseFlashAttention attention;
  mie::NpuLightningIndexer::Outputs picked;
  mie::NpuSparseFlashAttention::Outputs attended;
};
