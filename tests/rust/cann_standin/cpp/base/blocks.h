// What the diffusion operators share: their layouts, and attention from a block of queries to a list of key blocks.
#pragma once

#include "base/entry.h"
#include "base/softmax.h"

namespace standin {

/// A tensor in any of the four layouts, with each batch item's length. Lists give lengths, never running totals.
class Batch {
 public:
  /// An empty list means full lengths, and one entry serves every item.
  Batch(const Tensor& tensor, const Text& layout, int64_t heads, const Shape& lengths);

  int64_t items() const { return static_cast<int64_t>(lengths_.size()); }
  int64_t heads() const { return view_.size(-3); }
  int64_t width() const { return view_.size(-1); }
  int64_t length(int64_t b) const { return lengths_.at(b); }
  /// The tensor's length, or the longest item of a packed one.
  int64_t capacity() const;
  /// [length, width]
  Tensor head(int64_t b, int64_t h) const;

 private:
  Tensor view_;  // [B,N,S,D], or [N,T,D] when packed
  Shape lengths_;
};

std::vector<Row> read_rows(const Tensor& matrix);

/// One query head and the key head that it reads.
struct Head {
  int64_t b, h, key_head;
  std::vector<Row> q, k, v;
  Tensor out;

  /// `blocks` of `size` keys each; keys from `limit` on are left out.
  Softmax attend(int64_t i, double scale, const Shape& blocks, int64_t size, int64_t limit) const;
};

/// Checks that the four tensors go together.
void require_attention_shapes(const Batch& q, const Batch& k, const Batch& v, const Batch& out, int64_t key_heads);
void for_each_head(const Batch& q, const Batch& k, const Batch& v, const Batch& out,
                   const std::function<void(Head&)>& visit);

}  // namespace standin
