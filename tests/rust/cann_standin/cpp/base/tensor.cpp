#include "base/tensor.h"

#include <algorithm>
#include <cstring>

namespace standin {
namespace {

[[noreturn]] void out_of_bounds(const Tensor& tensor, const Shape& index) {
  fail(ACLNN_ERR_PARAM_INVALID, to_text(index) + " lies outside " + tensor.name + to_text(tensor.shape));
}

}  // namespace

std::string to_text(const Shape& shape) {
  std::string text;
  for (int64_t size : shape) text += (text.empty() ? "" : ",") + std::to_string(size);
  return "[" + text + "]";
}

int64_t Tensor::size(int64_t axis) const {
  if (axis < -rank() || axis >= rank()) fail(ACLNN_ERR_PARAM_INVALID, name + to_text(shape) + " has too few axes");
  return shape[axis < 0 ? axis + rank() : axis];
}

int64_t Tensor::elements() const {
  int64_t count = 1;
  for (int64_t size : shape) count *= size;
  return count;
}

bool Tensor::contiguous() const {
  if (elements() == 0) return true;
  for (int64_t axis = rank() - 1, step = 1; axis >= 0; step *= shape[axis--]) {
    if (shape[axis] != 1 && strides[axis] != step) return false;
  }
  return true;
}

Tensor Tensor::operator[](int64_t index) const {
  Tensor view = narrowed(index, 1);
  view.shape.erase(view.shape.begin());
  view.strides.erase(view.strides.begin());
  return view;
}

Tensor Tensor::narrowed(int64_t start, int64_t length) const {
  if (start < 0 || length < 0 || start + length > size(0)) out_of_bounds(*this, {start + length - 1});
  Tensor view = *this;
  view.first += start * strides[0];
  view.shape[0] = length;
  return view;
}

Tensor Tensor::transposed(int64_t a, int64_t b) const {
  Tensor view = *this;
  view.shape[a] = size(b);
  view.shape[b] = size(a);
  std::swap(view.strides[a], view.strides[b]);
  return view;
}

Tensor Tensor::reshaped(const Shape& new_shape) const {
  Tensor view = *this;
  view.shape = view.strides = new_shape;
  for (int64_t axis = view.rank() - 1, step = 1; axis >= 0; step *= new_shape[axis--]) view.strides[axis] = step;
  if (!contiguous() || view.elements() != elements()) {
    fail(ACLNN_ERR_PARAM_INVALID, name + to_text(shape) + " cannot be read as " + to_text(new_shape));
  }
  return view;
}

Tensor Tensor::broadcast(const Shape& new_shape) const {
  Tensor view = *this;
  view.shape = new_shape;
  view.strides.assign(new_shape.size(), 0);
  for (int64_t axis = 0, target = view.rank() - rank(); axis < rank(); ++axis, ++target) {
    if (target < 0 || (shape[axis] != 1 && shape[axis] != new_shape[target])) {
      fail(ACLNN_ERR_PARAM_INVALID, name + to_text(shape) + " does not broadcast to " + to_text(new_shape));
    }
    if (shape[axis] != 1) view.strides[target] = strides[axis];
  }
  return view;
}

uint8_t* Tensor::locate(Index index, int64_t free_axes) const {
  if (elements() == 0 || static_cast<int64_t>(index.size()) + free_axes != rank()) out_of_bounds(*this, index);
  int64_t offset = first, axis = 0;
  for (int64_t position : index) {
    if (position < 0 || position >= shape[axis]) out_of_bounds(*this, index);
    offset += position * strides[axis++];
  }
  return region.host() + offset * element_size(dtype);
}

double Tensor::at(Index index) const { return load(dtype, locate(index, 0)); }

void Tensor::set(Index index, double value) const { store(dtype, locate(index, 0), value); }

Row Tensor::row(Index index) const {
  const uint8_t* start = locate(index, 1);
  const size_t step = strides.back() * element_size(dtype);
  Row row(shape.back());
  for (size_t i = 0; i < row.size(); ++i) row[i] = load(dtype, start + i * step);
  return row;
}

void Tensor::set_row(Index index, const Row& values) const {
  uint8_t* start = locate(index, 1);
  const size_t step = strides.back() * element_size(dtype);
  for (int64_t i = 0; i < shape.back(); ++i) store(dtype, start + i * step, values.at(i));
}

Row Tensor::values() const {
  Row values;
  for_each([&](size_t offset) { values.push_back(load(dtype, region.host() + offset)); });
  return values;
}

void Tensor::set_values(const Row& values) const {
  size_t next = 0;
  for_each([&](size_t offset) { store(dtype, region.host() + offset, values.at(next++)); });
}

void Tensor::for_each(const std::function<void(size_t)>& visit) const {
  const size_t bytes = element_size(dtype);
  Shape index(shape.size());
  for (int64_t left = elements(), offset = first; left > 0; --left) {
    visit(offset * bytes);
    for (int64_t axis = rank() - 1; axis >= 0; --axis) {
      offset += strides[axis];
      if (++index[axis] < shape[axis]) break;
      offset -= shape[axis] * strides[axis];
      index[axis] = 0;
    }
  }
}

void Tensor::mark_prepared() const {
  for_each([&](size_t offset) { region.block->prepared[region.offset + offset] = true; });
}

void Tensor::poison_unprepared() const {
  const bool floating = dtype == ACL_FLOAT || dtype == ACL_FLOAT16 || dtype == ACL_BF16;
  const size_t bytes = element_size(dtype);
  for_each([&](size_t offset) {
    const auto flags = region.block->prepared.begin() + region.offset + offset;
    // All ones is NaN in every float, but in an index it would pass for the filler -1.
    if (!*flags) std::memset(region.host() + offset, floating ? 0xff : kPoison, bytes);
    std::fill_n(flags, bytes, false);
  });
}

}  // namespace standin
