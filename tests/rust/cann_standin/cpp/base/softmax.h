// The arithmetic that the attention operators share, in double precision.
#pragma once

#include <algorithm>
#include <cmath>

#include "base/tensor.h"

namespace standin {

double dot(const Row& a, const Row& b);
void add_scaled(Row& sum, double factor, const Row& row);
Row scaled(Row row, double factor);

/// A softmax-weighted mean of value rows, built one key at a time.
class Softmax {
 public:
  /// The sink is a logit with no value.
  explicit Softmax(int64_t width, double sink = -INFINITY) : max_(sink), sum_(sink > -INFINITY), total_(width) {}

  void add(double score, const Row& value);

  bool empty() const { return sum_ == 0; }
  double max() const { return max_; }
  double sum() const { return sum_; }
  double log_sum_exp() const { return max_ + std::log(sum_); }
  Row mean() const { return empty() ? total_ : scaled(total_, 1 / sum_); }

 private:
  double max_, sum_;
  Row total_;
};

}  // namespace standin
