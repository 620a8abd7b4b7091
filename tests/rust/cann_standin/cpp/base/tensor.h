// A decoded tensor argument: a bounds-checked view of device memory whose elements are read and written as doubles.
#pragma once

#include <initializer_list>

#include "runtime/runtime.h"

namespace standin {

using Shape = std::vector<int64_t>;
using Row = std::vector<double>;
using Index = std::initializer_list<int64_t>;

/// Fails for a type that the stand-in does not know.
size_t element_size(aclDataType dtype);
std::string to_text(aclDataType dtype);
std::string to_text(const Shape& shape);
double load(aclDataType dtype, const uint8_t* bytes);
/// Rounds to nearest even.
void store(aclDataType dtype, uint8_t* bytes, double value);

/// `count` elements from `start` on in a row of bytes.
Row field(const Row& bytes, int64_t start, int64_t count, aclDataType dtype);
/// Values times the scale of their tile, and then the rope.
Row dequantised(Row values, const Row& scales, const Row& rope);

struct Tensor {
  std::string name;
  bool present = false;
  aclDataType dtype = ACL_FLOAT;
  Shape shape, strides;
  Region region;
  int64_t first = 0;  // elements from the start of the region

  explicit operator bool() const { return present; }
  int64_t rank() const { return static_cast<int64_t>(shape.size()); }
  /// A negative axis counts from the end.
  int64_t size(int64_t axis) const;
  int64_t elements() const;
  bool contiguous() const;

  /// Drops the first axis.
  Tensor operator[](int64_t index) const;
  Tensor narrowed(int64_t start, int64_t length) const;
  Tensor transposed(int64_t a, int64_t b) const;
  Tensor reshaped(const Shape& new_shape) const;
  Tensor broadcast(const Shape& new_shape) const;
  /// For a dtype of one byte.
  Tensor as_bytes() const {
    Tensor bytes = *this;
    bytes.dtype = ACL_UINT8;
    return bytes;
  }

  double at(Index index) const;
  int64_t integer(Index index) const { return static_cast<int64_t>(at(index)); }
  void set(Index index, double value) const;
  /// The last axis, at the given leading indices.
  Row row(Index index) const;
  void set_row(Index index, const Row& values) const;
  /// Every element, in row-major order.
  Row values() const;
  void set_values(const Row& values) const;

  /// Calls `visit` with each element's byte offset in the region, in row-major order.
  void for_each(const std::function<void(size_t)>& visit) const;
  void mark_prepared() const;
  /// Poisons every element that no fill or copy has set since the memory last served as an output.
  void poison_unprepared() const;

 private:
  uint8_t* locate(Index index, int64_t free_axes) const;
};

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace standin
