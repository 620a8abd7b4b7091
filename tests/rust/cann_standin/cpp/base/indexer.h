// The lightning indexer and its gradient, which three packages export under the same names.
#pragma once

#include "base/sequences.h"

namespace standin {

/// Which published table of limits applies.
enum class IndexerBuild { kStock, kVendor, kV2 };

struct Indexer {
  IndexerBuild build;
  Tensor query, key, weights;
  Sequences queries, keys;
  int64_t count, mode, ratio = 1;
  /// Key lengths count tokens before compression, as in MindSpeed's forward, rather than stored rows.
  bool lengths_are_tokens = false;
  Tensor residual;
  /// Both or neither.
  Tensor query_scale, key_scale;

  /// The arguments with which every `aclnnLightningIndexer` begins.
  static Indexer from_lengths(IndexerBuild build, const Tensor& query, const Tensor& key, const Tensor& weights,
                              const Tensor& query_lengths, const Tensor& key_lengths, const Tensor& table,
                              const Text& query_layout, const Text& key_layout, int64_t count, int64_t mode);

  /// `values` is absent when it is not to be written.
  Kernel forward(const Tensor& indices, const Tensor& values) const;
  Kernel backward(const Tensor& dy, const Tensor& indices, const Tensor& dq, const Tensor& dk, const Tensor& dw) const;

 private:
  void validate() const;
  void validate_quantised() const;
  int64_t visible_keys(int64_t b, int64_t i) const;
  Row stored_key(int64_t b, int64_t j) const;
};

void require_no_window(int64_t pre_tokens, int64_t next_tokens);

}  // namespace standin
