#include "base/softmax.h"

namespace standin {

double dot(const Row& a, const Row& b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += a[i] * b[i];
  return sum;
}

void add_scaled(Row& sum, double factor, const Row& row) {
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += factor * row[i];
}

Row scaled(Row row, double factor) {
  for (double& value : row) value *= factor;
  return row;
}

void Softmax::add(double score, const Row& value) {
  if (score > max_) {
    const double shrink = std::exp(max_ - score);
    total_ = scaled(std::move(total_), shrink);
    sum_ *= shrink;
    max_ = score;
  }
  const double weight = std::exp(score - max_);
  add_scaled(total_, weight, value);
  sum_ += weight;
}

}  // namespace standin
