// How the language-model operators find one sequence's rows in a padded, packed or paged tensor.
#pragma once

#include "base/entry.h"

namespace standin {

enum class Layout { kPadded, kPacked, kPaged };

/// BSND, TND, or the operator's own spelling of the paged layout.
Layout parse_layout(const Text& text, const char* paged_name);
void require_layout_pair(Layout query, Layout key);
void require_page_size(const Tensor& cache);

struct Sequences {
  Layout layout;
  int64_t batch = 0;
  Tensor lengths;  // per sequence
  Tensor ends;     // packed: running totals, with or without a leading 0
  Tensor table;    // paged

  /// The first convention: one tensor, which holds running totals for a packed layout.
  static Sequences from_lengths(Layout layout, const Tensor& data, const Tensor& lengths, const Tensor& table);
  /// The second convention: [B+1] offsets for a packed layout, and separate lengths.
  static Sequences from_offsets(Layout layout, const Tensor& data, const Tensor& offsets, const Tensor& lengths,
                                const Tensor& table);

  int64_t start(int64_t b) const;
  int64_t length(const Tensor& data, int64_t b) const;
  /// The rows that belong to sequence `b`, padding included. Not for a paged layout.
  Tensor rows(const Tensor& data, int64_t b) const;
  /// The only head of row `j`.
  Row key(const Tensor& data, int64_t b, int64_t j) const;

 private:
  void validate(const Tensor& data) const;
};

/// `tensor`'s shape with its last `dropped` axes replaced by `tail`.
Shape with_tail(const Tensor& tensor, int64_t dropped, const Shape& tail);

/// Each release takes exactly one size.
void require_metadata(const Tensor& metadata);
/// A metadata operator writes a digest of its arguments, and the operator it serves faults unless its own agree.
Row metadata_digest(const Shape& attributes, const Text& layouts, std::initializer_list<Tensor> lengths);
/// `longest` holds the declared maximum lengths, which must cover the `actual` ones unless they are -1.
void write_metadata(const Tensor& metadata, const Row& digest, const Shape& longest);
void check_metadata(const Tensor& metadata, const Row& digest, const Shape& actual);
int64_t longest(const Sequences& sequences, const Tensor& data);

}  // namespace standin
