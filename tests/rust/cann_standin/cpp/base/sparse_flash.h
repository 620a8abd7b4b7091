// Attention over the indexer's picks, as DeepSeek-V3.2 uses it. CANN and vllm-ascend's package both export it.
#pragma once

#include "base/sequences.h"

namespace standin {

struct SparseFlash {
  Tensor query, key, value, indices, table, query_lengths, key_lengths, query_rope, key_rope, sinks;
  double scale;
  int64_t block;
  Text query_layout, key_layout;
  int64_t mode, pre_tokens, next_tokens, attention_mode;
  bool statistics;
  Tensor out, max, sum;

  Kernel plan() const;
  void attend(const Sequences& queries, const Sequences& keys, int64_t b, int64_t i) const;
};

}  // namespace standin
