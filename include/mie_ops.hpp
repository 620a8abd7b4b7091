// mie_ops for C++17: tensors that own their shapes, defaults by construction, and exceptions for statuses.
// SPDX-License-Identifier: Apache-2.0
//
//   mie::LayerNorm norm;   // the C argument struct, holding its defaults
//   norm.input = x;        // by pointer: x must outlive the call
//   ...
//   auto [out, mean, rstd] = norm.run();
//
// All of it is inline over mie_ops.h, which documents the arguments. No C++ type crosses the library's boundary.

#ifndef MIE_OPS_HPP
#define MIE_OPS_HPP

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <limits>
#include <memory>
#include <new>
#include <stdexcept>
#include <utility>
#include <vector>

#include "mie_ops.h"

namespace mie {

class Error : public std::runtime_error {
 public:
  Error(mie_status status, const char* message) : std::runtime_error(message), status_(status) {}
  mie_status status() const noexcept { return status_; }

 private:
  mie_status status_;
};

// Throws the calling thread's last error unless `status` is MIE_OK.
inline void check(mie_status status) {
  if (status != MIE_OK) throw Error(status, mie_last_error());
}

namespace dtype {
inline constexpr mie_dtype bf16{MIE_BFLOAT, 16, 1}, f16{MIE_FLOAT, 16, 1}, f32{MIE_FLOAT, 32, 1};
inline constexpr mie_dtype f8_e4m3fn{MIE_FLOAT8_E4M3FN, 8, 1}, f8_e8m0fnu{MIE_FLOAT8_E8M0FNU, 8, 1};
inline constexpr mie_dtype i8{MIE_INT, 8, 1}, i32{MIE_INT, 32, 1}, i64{MIE_INT, 64, 1};
inline constexpr mie_dtype u8{MIE_UINT, 8, 1}, boolean{MIE_BOOL, 8, 1};
}  // namespace dtype

inline constexpr mie_device cpu{MIE_DEVICE_CPU, 0};

using Sizes = std::vector<std::int64_t>;

// Owns a mie_tensor with its shape and strides, and the data too if it came from `zeros`. Moving it keeps pointers to
// the mie_tensor valid, and leaves behind an absent tensor, like a default-constructed one, that only converts to null.
class Tensor {
 public:
  Tensor() = default;

  // The caller's memory, which is written only if the tensor is an output. No strides means row-major.
  static Tensor view(const void* data, mie_dtype dtype, Sizes shape, Sizes strides = {}, mie_device device = cpu) {
    if (!strides.empty() && strides.size() != shape.size()) {
      throw Error(MIE_INVALID_ARGUMENT, "mie::Tensor: strides must be empty or as many as the sizes");
    }
    Tensor tensor;
    State& state = *(tensor.state_ = std::make_unique<State>());
    state.shape = std::move(shape);
    state.strides = std::move(strides);
    const std::int64_t* steps = state.strides.empty() ? nullptr : state.strides.data();
    const auto rank = static_cast<std::int32_t>(state.shape.size());
    state.raw = {const_cast<void*>(data), device, rank, dtype, state.shape.data(), steps, 0};
    return tensor;
  }

  // New row-major host memory. Throws std::bad_alloc if there is not enough.
  static Tensor zeros(mie_dtype dtype, Sizes shape) {
    Tensor tensor = view(nullptr, dtype, std::move(shape));
    if (const std::size_t count = tensor.size()) {
      tensor.state_->memory.reset(std::calloc(count, (dtype.bits + 7u) / 8u));
      if (!(tensor.state_->raw.data = tensor.state_->memory.get())) throw std::bad_alloc();
    }
    return tensor;
  }

  mie_dtype dtype() const { return state_->raw.dtype; }
  const Sizes& shape() const { return state_->shape; }

  // The number of elements.
  std::size_t size() const {
    std::size_t count = 1;
    for (const std::int64_t signed_size : shape()) {
      const auto size = static_cast<std::size_t>(signed_size);
      if (signed_size < 0 || (size != 0 && count > std::numeric_limits<std::size_t>::max() / size)) {
        throw Error(MIE_INVALID_ARGUMENT, "mie::Tensor: a size is negative, or their product overflows");
      }
      count *= size;
    }
    return count;
  }

  // The first element. T has the dtype's width: std::uint16_t for bf16, say.
  template <class T>
  T* data() const {
    if (sizeof(T) * 8 != dtype().bits) throw Error(MIE_INVALID_ARGUMENT, "mie::Tensor: T must have the dtype's width");
    return static_cast<T*>(state_->raw.data);
  }

  // For argument structs. A temporary would leave them dangling, so it does not convert.
  operator const mie_tensor*() const& noexcept { return state_ ? &state_->raw : nullptr; }
  operator const mie_tensor*() const&& = delete;

  // For an argument that the operator writes, such as a cache.
  mie_tensor* written() & noexcept { return state_ ? &state_->raw : nullptr; }

 private:
  struct Free {
    void operator()(void* memory) const noexcept { std::free(memory); }
  };
  struct State {
    mie_tensor raw{};
    Sizes shape, strides;
    std::unique_ptr<void, Free> memory;
  };
  std::unique_ptr<State> state_;
};

struct Context : mie_context {
  // The library's own pool. 0 threads means one per core.
  explicit Context(std::int64_t max_threads = 0) : mie_context{} {
    check(mie_context_init(this, sizeof(mie_context)));
    threads = max_threads;
  }

  // The caller's pool, which must outlive the calls. `pool.parallel_for(count, task)` calls `task(i)` for each i below
  // count. It may throw, but not while a task is running or queued: the calling thread then does what is left.
  template <class Pool>
  Context(std::int64_t max_threads, Pool& pool) : Context(max_threads) {
    parallel_for_data = std::addressof(pool);
    parallel_for = [](void* user_data, std::size_t count, mie_task task, void* state) noexcept {
      try {
        static_cast<Pool*>(user_data)->parallel_for(count, [=](std::size_t index) { task(state, index); });
      } catch (...) {
        // An exception must not unwind through the library, which finishes the work by itself.
      }
    };
  }
};

// An argument struct that knows its operator's three functions.
template <class Args, std::size_t Count, auto Init, auto Describe, auto Run>
struct Operator : Args {
  using Outputs = std::array<Tensor, Count>;

  Operator() : Args{} { check(Init(this, sizeof(Args))); }

  // The outputs' dtypes and shapes. It reads no data.
  std::array<mie_output_spec, Count> specs() const {
    std::array<mie_output_spec, Count> result{};
    check(Describe(this, result.data(), Count));
    return result;
  }

  // Host outputs, good for any number of calls with these shapes.
  Outputs allocate() const {
    Outputs outputs;
    std::size_t at = 0;
    for (const auto& spec : specs())
      outputs[at++] = Tensor::zeros(spec.dtype, Sizes(spec.shape, spec.shape + spec.ndim));
    return outputs;
  }

  void run(const Context& context, const Outputs& outputs) const {
    std::array<mie_tensor, Count> raw{};
    for (std::size_t at = 0; at < Count; at++) {
      const mie_tensor* output = outputs[at];
      if (!output) throw Error(MIE_INVALID_ARGUMENT, "mie::Operator: an output is absent, but all are required");
      raw[at] = *output;
    }
    check(Run(&context, this, raw.data(), Count));
  }

  // Runs into new host outputs.
  [[nodiscard]] Outputs run(const Context& context = Context()) const {
    Outputs outputs = allocate();
    run(context, outputs);
    return outputs;
  }
};

#define MIE_OPERATOR(name, count) Operator<name##_args, count, name##_init, name##_outputs, name>
// Generated by `make header`.
using NpuLightningIndexer = MIE_OPERATOR(mie_npu_lightning_indexer, 1);
using LightningIndexer = MIE_OPERATOR(mie_lightning_indexer, 2);
using LightningIndexerGrad = MIE_OPERATOR(mie_lightning_indexer_grad, 3);
using NpuSparseFlashAttention = MIE_OPERATOR(mie_npu_sparse_flash_attention, 3);
using SlidingWindowAttention = MIE_OPERATOR(mie_sliding_window_attention, 1);
using SparseWindowAttention = MIE_OPERATOR(mie_sparse_window_attention, 1);
using SparseFlashMla = MIE_OPERATOR(mie_sparse_flash_mla, 2);
using NormRopeCache = MIE_OPERATOR(mie_norm_rope_cache, 0);
using NpuRotaryMul = MIE_OPERATOR(mie_npu_rotary_mul, 1);
using Compressor = MIE_OPERATOR(mie_compressor, 1);
using Attention = MIE_OPERATOR(mie_attention, 2);
using La = MIE_OPERATOR(mie_la, 2);
using LaPreprocess = MIE_OPERATOR(mie_la_preprocess, 3);
using RainFusionAttention = MIE_OPERATOR(mie_rainfusionattention, 2);
using SparseBlockEstimate = MIE_OPERATOR(mie_sparse_block_estimate, 2);
using AdaBlockSparseAttention = MIE_OPERATOR(mie_ada_block_sparse_attention, 1);
using BlockSparseAttention = MIE_OPERATOR(mie_block_sparse_attention, 2);
using AdaLn = MIE_OPERATOR(mie_adaln, 1);
using AdaLnV2 = MIE_OPERATOR(mie_adaln_v2, 3);
using LayerNorm = MIE_OPERATOR(mie_layernorm, 3);
using NpuRmsNorm = MIE_OPERATOR(mie_npu_rms_norm, 2);
using HstuAttention = MIE_OPERATOR(mie_hstu_attention, 1);
using HstuAttentionBackward = MIE_OPERATOR(mie_hstu_attention_backward, 4);
using NpuSparseFlashAttentionGrad = MIE_OPERATOR(mie_npu_sparse_flash_attention_grad, 5);
using SparseFlashMlaGrad = MIE_OPERATOR(mie_sparse_flash_mla_grad, 6);
using NpuBlockSparseAttentionBackward = MIE_OPERATOR(mie_npu_block_sparse_attention_backward, 3);
using NpuSparseLightningIndexerGradKlLoss = MIE_OPERATOR(mie_npu_sparse_lightning_indexer_grad_kl_loss, 4);
using NpuDenseLightningIndexerGradKlLoss = MIE_OPERATOR(mie_npu_dense_lightning_indexer_grad_kl_loss, 4);
using AttentionBackward = MIE_OPERATOR(mie_attention_backward, 3);
using Linear = MIE_OPERATOR(mie_linear, 1);
using Experts = MIE_OPERATOR(mie_experts, 1);
using ExpertsBackward = MIE_OPERATOR(mie_experts_backward, 2);
using HyperConnection = MIE_OPERATOR(mie_hyper_connection, 3);
using NpuMlaProcess = MIE_OPERATOR(mie_npu_mla_process, 2);
using ApplyTopKTopPCustom = MIE_OPERATOR(mie_apply_top_k_top_p_custom, 0);
#undef MIE_OPERATOR

}  // namespace mie

#endif  // MIE_OPS_HPP
