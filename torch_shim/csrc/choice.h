// Which of PyTorch's calls `accelerate` serves, and a count of each outcome.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <stdexcept>

namespace mie_torch {

// `_torch/accelerate.py` names both lists, in this order.
enum class Work { kAttention, kAttentionBackward, kAttentionLayer, kProduct, kCount };
enum class Outcome { kServed, kSize, kDtype, kArguments, kCount };

// A product is [rows, depth] x [depth, columns]. Attention has queries for rows, keys for columns, and its head size
// for depth, `batch` times over.
struct Problem {
  Work work;
  torch::headeronly::ScalarType dtype;
  int64_t batch, rows, columns, depth;
  bool is_causal = false, is_grouped = false, is_biased_by_head = false;
  // The weight is stored as [depth, columns]; the tokens lie column by column, as for a weight's gradient.
  bool is_transposed = false, is_by_column = false;

  int64_t weights() const { return depth * columns; }
};

// Whether a gain was measured on its kind. A no is counted.
bool is_chosen(const Problem& problem);

void count(Work work, Outcome outcome);

// Runs `serve`, and counts the call. False if the library refused it, so that PyTorch may take it, or refuse it in its
// own words.
template <class Serve>
bool attempt(Work work, Serve serve) {
  try {
    serve();
  } catch (const std::runtime_error&) {
    count(work, Outcome::kArguments);
    return false;
  }
  count(work, Outcome::kServed);
  return true;
}

}  // namespace mie_torch
