// mie_ops.hpp: ownership, exceptions and lent pools.

#include <algorithm>
#include <mie_ops.hpp>
#include <set>
#include <string>
#include <string_view>
#include <type_traits>

#include "support.h"

namespace {

using mie::Tensor;
namespace dtype = mie::dtype;

static_assert(std::is_assignable_v<const mie_tensor*&, const Tensor&>);
static_assert(!std::is_assignable_v<const mie_tensor*&, Tensor&&>, "a temporary would dangle");
static_assert(std::is_nothrow_move_constructible_v<Tensor> && !std::is_copy_constructible_v<Tensor>);

template <class Body>
bool is_invalid(std::string_view words, Body body) {
  try {
    body();
  } catch (const mie::Error& error) {
    return error.status() == MIE_INVALID_ARGUMENT && std::string_view(error.what()).find(words) != words.npos;
  }
  return false;
}

void tensors() {
  Tensor first = Tensor::zeros(dtype::bf16, {2, 3});
  const mie_tensor* raw = first;
  const Tensor second = std::move(first);
  CHECK(raw == second && raw->ndim == 2 && raw->shape[1] == 3 && !raw->strides);
  CHECK(static_cast<const mie_tensor*>(first) == nullptr);
  CHECK(second.size() == 6 && second.data<std::uint16_t>()[5] == 0);
  CHECK(Tensor::zeros(dtype::f32, {4, 0}).size() == 0 && Tensor::zeros(dtype::f32, {}).size() == 1);

  CHECK(is_invalid("width", [&] { second.data<float>(); }));
  CHECK(is_invalid("negative", [] { Tensor::zeros(dtype::f32, {-1}); }));
  CHECK(is_invalid("overflows", [] { Tensor::zeros(dtype::f32, {1LL << 40, 1LL << 40}); }));
  CHECK(is_invalid("strides", [] { Tensor::view(nullptr, dtype::f32, {1, 2}, {1}); }));
  try {
    Tensor::zeros(dtype::f32, {1LL << 55});
    CHECK(!"2^57 bytes were allocated");
  } catch (const std::bad_alloc&) {
  }
}

void a_call_and_its_errors() {
  const float columns[] = {1, 10, 5, 14};
  const std::int64_t width = 2;
  const Tensor x = Tensor::view(columns, dtype::f32, {2, 2}, {1, 2});
  mie::LayerNorm norm;
  CHECK(norm.eps == 1e-5);
  CHECK(is_invalid("layernorm: input is null", [&] { (void)norm.run(); }));
  norm.input = x;
  norm.normalized_shape = &width;
  norm.normalized_shape_count = 1;
  norm.eps = 12;

  const auto [out, mean, rstd] = norm.run();
  CHECK(out.shape() == x.shape() && mean.shape() == mie::Sizes({2, 1}));
  CHECK(out.data<float>()[2] == -0.5f && mean.data<float>()[1] == 12 && rstd.data<float>()[0] == 0.25f);

  float own[4] = {};
  auto outputs = norm.allocate();
  outputs[0] = Tensor::view(own, dtype::f32, {2, 2});
  norm.run(mie::Context(1), outputs);
  CHECK(std::equal(own, own + 4, out.data<float>()));
  CHECK(is_invalid("absent", [&] { norm.run(mie::Context(), {}); }));
}

struct SerialPool {
  std::size_t fail_at, tasks = 0;

  template <class Task>
  void parallel_for(std::size_t count, Task task) {
    for (std::size_t index = 0; index < count; index++) {
      if (index == fail_at) throw std::bad_alloc();
      task(index);
      tasks++;
    }
  }
};

void lent_pools_may_throw() {
  // Key i scores i, so the last keys win.
  constexpr int keys = 8192;
  const Tensor query = Tensor::zeros(dtype::f32, {1, 1, 16, 32}), weights = Tensor::zeros(dtype::f32, {1, 1, 16});
  const Tensor key = Tensor::zeros(dtype::f32, {1, keys, 1, 32});
  query.data<float>()[0] = weights.data<float>()[0] = 1;
  for (int at = 0; at < keys; at++) key.data<float>()[at * 32] = static_cast<float>(at);
  mie::LightningIndexer indexer;
  indexer.query = query;
  indexer.key = key;
  indexer.weights = weights;
  indexer.sparse_count = 2;
  for (const std::size_t fail_at : {0, 1, 9}) {
    SerialPool pool{fail_at};
    const auto [indices, values] = indexer.run(mie::Context(3, pool));
    CHECK(indices.data<std::int32_t>()[0] == keys - 1 && values.data<float>()[1] == keys - 2);
    CHECK((pool.tasks > 0) == (fail_at > 0));
  }
}

// Released aliases keep their names, and each reaches an operator of its own. run.sh checks that none is missing.
template <class... Operators>
void aliases_reach_distinct_operators() {
  std::set<std::string> messages;
  ((CHECK(is_invalid("is null", [] { Operators().specs(); })), messages.insert(mie_last_error())), ...);
  CHECK(messages.size() == sizeof...(Operators));
}

}  // namespace

int main() {
  using namespace mie;
  tensors();
  a_call_and_its_errors();
  lent_pools_may_throw();
  aliases_reach_distinct_operators<NpuLightningIndexer, LightningIndexer, LightningIndexerGrad, NpuSparseFlashAttention,
                                   SlidingWindowAttention, SparseWindowAttention, HstuAttention, HstuAttentionBackward,
                                   La, LaPreprocess, RainFusionAttention, SparseBlockEstimate, AdaBlockSparseAttention,
                                   BlockSparseAttention, AdaLn, AdaLnV2, LayerNorm, SparseFlashMla, NormRopeCache,
                                   NpuRmsNorm, NpuRotaryMul, Compressor, Attention, AttentionBackward,
                                   NpuSparseFlashAttentionGrad, SparseFlashMlaGrad, NpuBlockSparseAttentionBackward,
                                   NpuSparseLightningIndexerGradKlLoss, NpuDenseLightningIndexerGradKlLoss>();
}
