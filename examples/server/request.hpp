// One DeepSeek-V3.2 attention layer on paged FP8 caches. Random numbers stand in for the model's projections.

#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <mie_ops.hpp>
#include <random>
#include <utility>
#include <vector>

constexpr int kPageSize = 128;
constexpr int kIndexHeads = 64, kIndexSize = 128, kTopK = 2048;
// One rank's share of the 128 heads at 8-way tensor parallelism. The latent row is both key and value.
constexpr int kHeads = 16, kLatentSize = 512, kRopeSize = 64;
constexpr int kIndexBytes = 132, kLatentBytes = 656;
constexpr double kScale = 0.135;

using bf16 = std::uint16_t;

inline double angle(std::int32_t position, int pair) { return position * std::pow(1e4, -2.0 * pair / kRopeSize); }

// The rows that a token leaves behind, in the formats "index_fp8" and "mla_fp8". All requests share it.
struct Cache {
  explicit Cache(std::int64_t pages)
      : index_keys(mie::Tensor::zeros(mie::dtype::u8, {pages, kPageSize, 1, kIndexBytes})),
        latents(mie::Tensor::zeros(mie::dtype::u8, {pages, kPageSize, 1, kLatentBytes})) {}

  mie::Tensor index_keys, latents;
};

// The calls for some new tokens of one sequence. They are set up once, and a step only changes their data.
struct Step {
  Step(Cache& cache, const mie::Tensor& block_table, const mie::Tensor& length, std::int64_t new_tokens)
      : tokens(new_tokens) {
    std::fill_n(gamma.data<float>(), kLatentSize, 1.0f);
    for (mie::NormRopeCache* write : {&write_index, &write_latent}) {
      write->slot_mapping = slots;
      write->cos = cos;
      write->sin = sin;
      write->round_scale = 1;
    }
    write_index.x = index_key;
    write_index.cache = cache.index_keys.written();
    write_index.cache_format = "index_fp8";
    write_index.rope_first = 1;
    write_index.hadamard = 1;
    write_latent.x = latent;
    write_latent.cache = cache.latents.written();
    write_latent.cache_format = "mla_fp8";
    write_latent.gamma = gamma;

    indexer.query = index_query;
    indexer.key = cache.index_keys;
    indexer.key_format = "index_fp8";
    indexer.layout_key = MIE_LAYOUT_PA_BSND;
    indexer.weights = index_weights;
    indexer.actual_seq_lengths_key = length;
    indexer.block_table = block_table;
    indexer.sparse_count = kTopK;
    indexer.return_value = 0;
    picked = indexer.allocate();

    attention.query = query;
    attention.query_rope = rope_query;
    attention.key = attention.value = cache.latents;
    attention.kv_format = "mla_fp8";
    attention.sparse_indices = picked[0];
    attention.actual_seq_lengths_kv = length;
    attention.block_table = block_table;
    attention.layout_kv = MIE_LAYOUT_PA_BSND;
    attention.scale_value = kScale;
    attended = attention.allocate();
  }

  void run(const mie::Context& context) {
    write_index.run(context, {});
    write_latent.run(context, {});
    indexer.run(context, picked);
    attention.run(context, attended);
  }

  std::int64_t tokens;
  mie::Tensor slots = mie::Tensor::zeros(mie::dtype::i64, {tokens});
  mie::Tensor gamma = mie::Tensor::zeros(mie::dtype::f32, {kLatentSize});
  mie::Tensor cos = mie::Tensor::zeros(mie::dtype::f32, {tokens, kRopeSize});
  mie::Tensor sin = mie::Tensor::zeros(mie::dtype::f32, {tokens, kRopeSize});
  mie::Tensor index_key = mie::Tensor::zeros(mie::dtype::bf16, {tokens, 1, kIndexSize});
  mie::Tensor latent = mie::Tensor::zeros(mie::dtype::bf16, {tokens, 1, kLatentSize + kRopeSize});
  mie::Tensor index_query = mie::Tensor::zeros(mie::dtype::bf16, {1, tokens, kIndexHeads, kIndexSize});
  mie::Tensor index_weights = mie::Tensor::zeros(mie::dtype::bf16, {1, tokens, kIndexHeads});
  mie::Tensor query = mie::Tensor::zeros(mie::dtype::bf16, {1, tokens, kHeads, kLatentSize});
  mie::Tensor rope_query = mie::Tensor::zeros(mie::dtype::bf16, {1, tokens, kHeads, kRopeSize});

  mie::NormRopeCache write_index, write_latent;
  mie::LightningIndexer indexer;
  mie::NpuSparseFlashAttention attention;
  mie::LightningIndexer::Outputs picked;
  mie::NpuSparseFlashAttention::Outputs attended;
};

// A sequence and its pages. It writes only to those, so requests need no lock.
struct Request {
  Request(Cache& shared, std::vector<std::int32_t> own_pages, unsigned seed)
      : cache(shared),
        pages(std::move(own_pages)),
        block_table(mie::Tensor::view(pages.data(), mie::dtype::i32, {1, static_cast<std::int64_t>(pages.size())})),
        random(seed) {}

  std::int32_t tokens() const { return *length.data<std::int32_t>(); }

  std::int64_t slot(std::int32_t token) const {
    return std::int64_t{pages.at(token / kPageSize)} * kPageSize + token % kPageSize;
  }

  // Makes the inputs of the next `count` tokens: a chunk of the prompt, or one decoded token.
  Step& project(int count) {
    if (!step || step->tokens != count) step = std::make_unique<Step>(cache, block_table, length, count);
    for (int at = 0; at < count; at++) {
      const std::int32_t token = (*length.data<std::int32_t>())++;
      step->slots.data<std::int64_t>()[at] = slot(token);
      for (int channel = 0; channel < kRopeSize; channel++) {
        step->cos.data<float>()[at * kRopeSize + channel] = static_cast<float>(std::cos(angle(token, channel / 2)));
        step->sin.data<float>()[at * kRopeSize + channel] = static_cast<float>(std::sin(angle(token, channel / 2)));
      }
    }
    for (const mie::Tensor* part :
         {&step->index_key, &step->latent, &step->index_query, &step->index_weights, &step->query, &step->rope_query}) {
      // Either sign, and a magnitude from 1/16 to 1.
      std::generate_n(part->data<bf16>(), part->size(),
                      [&] { return static_cast<bf16>((random() & 0x81ff) + 0x3d80); });
    }
    return *step;
  }

  Cache& cache;
  std::vector<std::int32_t> pages;
  mie::Tensor block_table, length = mie::Tensor::zeros(mie::dtype::i32, {1});
  std::minstd_rand random;
  std::unique_ptr<Step> step;
};
