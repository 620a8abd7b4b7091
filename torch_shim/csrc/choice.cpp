#include "choice.h"

#include <torch/csrc/stable/library.h>

#include <atomic>
#include <vector>

namespace mie_torch {
namespace {

using torch::headeronly::ScalarType;
using torch::stable::detail::from;
using torch::stable::detail::to;

// What may be served on this CPU. `_torch/accelerate.py` has the same bits.
enum Reach : int64_t { kF32 = 1, kF32OnSlowBlas = 2, k16Bits = 4, kSlowerCallsToo = 8 };

struct Gain {
  Work work;
  int64_t reach;
  int least_work;  // log2 of the multiply-adds in one product
  bool (*holds)(const Problem&);
};

#define WHERE(condition) [](const Problem& p) { return condition; }

// Where a gain was measured, with the copies that lay operands and results out. Any other call stays with PyTorch.
constexpr Gain kGains[] = {
    // PyTorch widens 16-bit keys slowly for few queries, and reads a key again for each head of its group. With a mask,
    // transformers passes such a group as queries.
    {Work::kAttention, k16Bits, 16, WHERE(p.rows <= 8 && p.batch * p.columns * p.depth >= 1 << 16)},
    {Work::kAttention, k16Bits, 22, WHERE(p.rows <= 16)},
    {Work::kAttention, k16Bits, 23, WHERE(p.depth <= 256 && (p.rows >= 64 || p.columns <= 128))},
    {Work::kAttention, kF32, 22, WHERE(p.rows <= 16 && p.is_grouped)},
    {Work::kAttention, kF32, 23, WHERE(p.is_causal && p.depth <= 256 && (p.rows >= 64 || p.columns <= 128))},
    {Work::kAttention, kF32, 25, WHERE(p.depth <= 64 && p.rows >= 128 && !p.is_biased_by_head)},
    {Work::kAttention, kF32, 28, WHERE(p.depth <= 128 && p.rows >= 128 && !p.is_biased_by_head)},

    {Work::kAttentionBackward, k16Bits, 20, WHERE(p.depth <= 256 && p.rows >= 16)},
    {Work::kAttentionBackward, kF32, 25, WHERE(p.is_causal && p.depth <= 256 && p.rows >= 256)},
    {Work::kAttentionBackward, kF32OnSlowBlas, 26, WHERE(p.depth <= 128 && p.rows >= 256 && !p.is_biased_by_head)},

    // PyTorch's layer keeps all of its scores in memory.
    {Work::kAttentionLayer, k16Bits, 20, WHERE(p.depth <= 256 && p.rows >= 16)},
    {Work::kAttentionLayer, kF32, 25, WHERE(p.depth <= 64 && p.rows >= 128)},
    {Work::kAttentionLayer, kF32, 28, WHERE(p.depth <= 128 && p.rows >= 128)},

    // Narrow matrices leave our vectors idle, and tokens that lie by column are copied first.
    {Work::kProduct, k16Bits, 14, WHERE(p.rows == 1 && p.is_transposed && p.columns >= 32)},
    {Work::kProduct, k16Bits, 16, WHERE(p.rows == 1 && p.columns >= 32 && p.depth >= 32)},
    {Work::kProduct, k16Bits, 13, WHERE(p.rows > 1 && !p.is_by_column && p.columns >= 8 && p.weights() >= 1 << 8)},
    {Work::kProduct, k16Bits, 20, WHERE(p.rows > 1 && p.columns >= 8 && p.depth >= 8 && p.weights() >= 1 << 12)},
    {Work::kProduct, kF32OnSlowBlas, 18,
     WHERE(p.rows <= 64 && !p.is_by_column && p.columns >= 256 && p.depth >= 512 && p.weights() >= 1 << 18)},
};

#undef WHERE

std::atomic<int64_t> reach{0};
std::atomic<int64_t> counts[static_cast<int>(Work::kCount)][static_cast<int>(Outcome::kCount)];

int64_t reach_for(ScalarType dtype) {
  if (dtype == ScalarType::Float) return kF32 | kF32OnSlowBlas;
  if (dtype == ScalarType::BFloat16 || dtype == ScalarType::Half) return k16Bits;
  return 0;
}

void set_reach(StableIValue* stack, uint64_t, uint64_t) { reach = to<int64_t>(stack[0]); }

void outcomes(StableIValue* stack, uint64_t, uint64_t) {
  std::vector<int64_t> all;
  for (const auto& row : counts) all.insert(all.end(), std::begin(row), std::end(row));
  stack[0] = from(all);
}

}  // namespace

bool is_chosen(const Problem& problem) {
  const int64_t allowed = reach, own = reach_for(problem.dtype) & allowed;
  const double work = static_cast<double>(problem.batch) * problem.rows * problem.columns * problem.depth;
  Outcome reason = Outcome::kDtype;
  for (const Gain& gain : kGains) {
    if (gain.work != problem.work || !(gain.reach & own)) continue;
    if (allowed & kSlowerCallsToo || (work >= 1 << gain.least_work && gain.holds(problem))) return true;
    reason = Outcome::kSize;
  }
  count(problem.work, reason);
  return false;
}

void count(Work work, Outcome outcome) { ++counts[static_cast<int>(work)][static_cast<int>(outcome)]; }

}  // namespace mie_torch

STABLE_TORCH_LIBRARY_FRAGMENT(mie_ops_private, m) {
  m.def("set_reach(int reach) -> ()");
  // The calls so far, by work and then by outcome.
  m.def("outcomes() -> int[]");
}
STABLE_TORCH_LIBRARY_IMPL(mie_ops_private, CompositeExplicitAutograd, m) {
  m.impl("set_reach", mie_torch::set_reach);
  m.impl("outcomes", mie_torch::outcomes);
}
