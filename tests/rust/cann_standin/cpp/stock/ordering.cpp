// The small operators that count, sort, search and look up.
#include <algorithm>
#include <numeric>

#include "base/sequences.h"

using namespace standin;

constexpr Entry kEntry{"stock", kA2A3And950, Strides::kAny};

ACLNN_OPERATOR(aclnnArange, kEntry, (Scalar, start), (Scalar, end), (Scalar, step), (InOut, out)) {
  require(step.value == 1 && end.value > start.value, "only steps of 1 are modelled");
  require_form(out, out.dtype, {static_cast<int64_t>(end.value - start.value)});
  return [=] {
    for (int64_t i = 0; i < out.size(0); ++i) out.set({i}, start.value + i);
  };
}

ACLNN_OPERATOR(aclnnSort, kEntry, (In, self), (bool, stable), (int64_t, dim), (bool, descending), (InOut, valuesOut),
               (InOut, indicesOut)) {
  require(dim == -1 && !descending, "only ascending order along the last axis is modelled");
  require_dtype(self, {ACL_FLOAT});  // Integers are sorted on the device's slow CPU.
  require_form(valuesOut, self.dtype, self.shape);
  require_form(indicesOut, ACL_INT64, self.shape);
  return [=] {
    Row values = self.values(), order(values.size());
    for (size_t first = 0, width = self.size(-1); first < values.size(); first += width) {
      double *row = &values[first], *places = &order[first];
      std::iota(places, places + width, 0);
      std::stable_sort(places, places + width, [=](size_t a, size_t b) { return row[a] < row[b]; });
      std::sort(row, row + width);
    }
    valuesOut.set_values(values);
    indicesOut.set_values(order);
  };
}

ACLNN_OPERATOR(aclnnSearchSorted, kEntry, (In, sortedSequence), (In, self), (bool, outInt32), (bool, right),
               (MaybeIn, sorter), (InOut, out)) {
  require_absent({sorter});
  require(sortedSequence.rank() == 1 && !right, "only the first place in one sequence is modelled");
  require_form(out, outInt32 ? ACL_INT32 : ACL_INT64, self.shape);
  return [=] {
    Row values = self.values(), sorted = sortedSequence.values();
    for (double& value : values) value = std::ranges::lower_bound(sorted, value) - sorted.begin();
    out.set_values(values);
  };
}

ACLNN_OPERATOR(aclnnIndexSelect, kEntry, (In, self), (int64_t, dim), (In, index), (InOut, out)) {
  require(self.rank() == 1 && dim == 0, "only a vector is modelled");
  require_dtype(index, {ACL_INT32, ACL_INT64});
  require_form(out, self.dtype, {index.elements()});
  return [=] {
    for (int64_t i = 0; i < out.size(0); ++i) out.set({i}, self.at({index.integer({i})}));
  };
}

ACLNN_OPERATOR(aclnnAny, kEntry, (In, self), (MaybeInts, dim), (bool, keepdim), (InOut, out)) {
  require(dim.values == Shape{-1} && keepdim, "only the last axis, kept, is modelled");
  require_form(out, ACL_BOOL, with_tail(self, 1, {1}));
  return [=] {
    Row values = self.values(), any(out.elements());
    for (size_t at = 0; at < values.size(); ++at) any[at / self.size(-1)] += values[at] != 0;
    out.set_values(any);
  };
}
