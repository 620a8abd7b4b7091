// The small operators that launch plans and torch itself use.
#include <algorithm>
#include <cmath>

#include "base/entry.h"

using namespace standin;

namespace {

constexpr Entry kEntry{"stock", k910 | kA2A3And950, Strides::kAny};

void require_distinct_elements(const Tensor& out) {
  for (int64_t axis = 0; axis < out.rank(); ++axis) {
    require(out.elements() == 0 || out.shape[axis] == 1 || out.strides[axis] > 0, "an output must not be expanded");
  }
}

Kernel fill(const Tensor& out, double value) {
  require_distinct_elements(out);
  return [=] {
    out.set_values(Row(out.elements(), value));
    out.mark_prepared();
  };
}

Kernel combine(const Tensor& left, const Tensor& right, const Tensor& out,
               std::function<double(double, double)> apply) {
  require_distinct_elements(out);
  for (int64_t axis = -out.rank(); axis < 0; ++axis) {
    const auto fills = [&](const Tensor& in) { return in.rank() >= -axis && in.size(axis) == out.size(axis); };
    require(fills(left) || fills(right), "the output is larger than its inputs broadcast together");
  }
  return [=, left = left.broadcast(out.shape), right = right.broadcast(out.shape)] {
    Row values = left.values();
    const Row others = right.values();
    for (size_t i = 0; i < values.size(); ++i) values[i] = apply(values[i], others[i]);
    out.set_values(values);
    out.mark_prepared();
  };
}

Kernel map(const Tensor& in, const Tensor& out, std::function<double(double)> apply) {
  require(in.shape == out.shape, "the input and the output have different shapes");
  return combine(in, in, out, [=](double x, double) { return apply(x); });
}

}  // namespace

ACLNN_OPERATOR(aclnnInplaceZero, kEntry, (InOut, selfRef)) { return fill(selfRef, 0); }

ACLNN_OPERATOR(aclnnInplaceOne, kEntry, (InOut, selfRef)) { return fill(selfRef, 1); }

ACLNN_OPERATOR(aclnnInplaceFillScalar, kEntry, (InOut, selfRef), (Scalar, value)) { return fill(selfRef, value.value); }

ACLNN_OPERATOR(aclnnInplaceCopy, kEntry, (InOut, selfRef), (In, src)) {
  return map(src.broadcast(selfRef.shape), selfRef, std::identity());
}

ACLNN_OPERATOR(aclnnCast, kEntry, (In, self), (aclDataType, dtype), (InOut, out)) {
  require_dtype(out, {dtype});
  return map(self, out, std::identity());
}

ACLNN_OPERATOR(aclnnFloorDivides, kEntry, (In, self), (Scalar, other), (InOut, out)) {
  return map(self, out, [=](double x) { return std::floor(x / other.value); });
}

ACLNN_OPERATOR(aclnnRemainderTensorScalar, kEntry, (In, self), (Scalar, other), (InOut, out)) {
  return map(self, out, [=](double x) { return x - std::floor(x / other.value) * other.value; });
}

ACLNN_OPERATOR(aclnnMuls, kEntry, (In, self), (Scalar, other), (InOut, out)) {
  return map(self, out, [=](double x) { return x * other.value; });
}

ACLNN_OPERATOR(aclnnAdds, kEntry, (In, self), (Scalar, other), (Scalar, alpha), (InOut, out)) {
  return map(self, out, [=](double x) { return x + alpha.value * other.value; });
}

ACLNN_OPERATOR(aclnnMul, kEntry, (In, self), (In, other), (InOut, out)) {
  return combine(self, other, out, std::multiplies());
}

ACLNN_OPERATOR(aclnnAdd, kEntry, (In, self), (In, other), (Scalar, alpha), (InOut, out)) {
  return combine(self, other, out, [=](double x, double y) { return x + alpha.value * y; });
}

ACLNN_OPERATOR(aclnnClamp, kEntry, (In, self), (Scalar, clipValueMin), (Scalar, clipValueMax), (InOut, out)) {
  require_dtype(out, {self.dtype});
  return map(self, out, [=](double x) { return std::max(std::min(x, clipValueMax.value), clipValueMin.value); });
}

ACLNN_OPERATOR(aclnnNeTensor, kEntry, (In, self), (In, other), (InOut, out)) {
  return combine(self, other, out, std::not_equal_to());
}

ACLNN_OPERATOR(aclnnNeScalar, kEntry, (In, self), (Scalar, other), (InOut, out)) {
  return map(self, out, [=](double x) { return x != other.value; });
}

ACLNN_OPERATOR(aclnnGeTensor, kEntry, (In, self), (In, other), (InOut, out)) {
  return combine(self, other, out, std::greater_equal());
}

ACLNN_OPERATOR(aclnnLtTensor, kEntry, (In, self), (In, other), (InOut, out)) {
  return combine(self, other, out, std::less());
}

ACLNN_OPERATOR(aclnnLtScalar, kEntry, (In, self), (Scalar, other), (InOut, out)) {
  return map(self, out, [=](double x) { return x < other.value; });
}

ACLNN_OPERATOR(aclnnInplaceMaskedFillScalar, kEntry, (InOut, selfRef), (In, mask), (Scalar, value)) {
  require_dtype(mask, {ACL_BOOL});
  return combine(selfRef, mask, selfRef, [=](double x, double is_masked) { return is_masked ? value.value : x; });
}

ACLNN_OPERATOR(aclnnInplaceAdd, kEntry, (InOut, selfRef), (In, other), (Scalar, alpha)) {
  return plan_aclnnAdd(In{selfRef}, other, alpha, selfRef);
}

ACLNN_OPERATOR(aclnnInplaceAdds, kEntry, (InOut, selfRef), (Scalar, other), (Scalar, alpha)) {
  return plan_aclnnAdds(In{selfRef}, other, alpha, selfRef);
}
