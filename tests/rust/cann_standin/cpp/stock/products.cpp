// Products with weights: plain, quantised, and grouped by expert.
#include <numeric>

#include "base/sequences.h"

using namespace standin;

namespace {

constexpr Entry kEntry{"stock", kA2A3And950, Strides::kAny};
constexpr Entry kGrouped{"stock", kA2A3And950, Strides::kAny, "GroupedMatmul"};

void require_filled(std::initializer_list<Tensor> tensors) {
  for (const Tensor& tensor : tensors) require(!tensor || tensor.elements() > 0, "an empty tensor is not taken");
}

void require_contiguous(std::initializer_list<Tensor> tensors) {
  for (const Tensor& tensor : tensors) require(!tensor || tensor.contiguous(), "only weights may be strided");
}

void require_short(int64_t length) { require(chip() == k950 || length <= 65535, "an axis is longer than 65535"); }

bool is_transposed(const Tensor& weight) {
  return weight.transposed(weight.rank() - 2, weight.rank() - 1).contiguous();
}

/// The weights of each output, from `[K, N]`.
std::vector<Row> columns_of(const Tensor& weight) {
  std::vector<Row> columns;
  const Tensor by_output = weight.transposed(0, 1);
  for (int64_t n = 0; n < by_output.size(0); ++n) columns.push_back(by_output.row({n}));
  return columns;
}

/// Each byte as its two e2m1 values, the low nibble first.
Row unpacked(const Row& bytes) {
  constexpr double kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  Row values;
  for (const double byte : bytes) {
    for (const int code : {static_cast<int>(byte) & 15, static_cast<int>(byte) >> 4}) {
      values.push_back(code & 8 ? -kMagnitudes[code & 7] : kMagnitudes[code]);
    }
  }
  return values;
}

/// `bias`, if present, broadcasts to `out`.
void multiply(const Tensor& x, const std::vector<Row>& columns, const Tensor& bias, const Tensor& out) {
  for (int64_t m = 0; m < x.size(0); ++m) {
    const Row row = x.row({m});
    Row sums = bias ? bias.broadcast(out.shape).row({m}) : Row(columns.size());
    for (size_t n = 0; n < sums.size(); ++n)
      sums[n] += std::inner_product(row.begin(), row.end(), columns[n].begin(), 0.0);
    out.set_row({m}, sums);
  }
}

/// Two matrices, or two stacks of one height. The real operator also broadcasts, and promotes dtypes.
void require_float_product(const Tensor& x, const Tensor& weight, const Tensor& out, int8_t math) {
  require_filled({x, weight});
  require_dtype(x, {ACL_BF16, ACL_FLOAT16, ACL_FLOAT});
  require(x.rank() == 2 || x.rank() == 3, "only matrices and stacks of them are modelled");
  require_form(weight, x.dtype, with_tail(x, 2, {x.size(-1), weight.size(-1)}));
  require_form(out, x.dtype, with_tail(x, 1, {weight.size(-1)}));
  require(math == 0 || x.dtype != ACL_FLOAT, "a cubeMathType that narrows f32 is not modelled");
}

aclDataType wide_bias(const Tensor& x) { return x.dtype == ACL_BF16 ? ACL_FLOAT : x.dtype; }

}  // namespace

ACLNN_OPERATOR(aclnnMatmul, kEntry, (In, self), (In, mat2), (Out, out), (int8_t, cubeMathType)) {
  require_float_product(self, mat2, out, cubeMathType);
  return [=] {
    if (self.rank() == 2) return multiply(self, columns_of(mat2), {}, out);
    for (int64_t g = 0; g < self.size(0); ++g) multiply(self[g], columns_of(mat2[g]), {}, out[g]);
  };
}

ACLNN_OPERATOR(aclnnAddmm, kEntry, (In, self), (In, mat1), (In, mat2), (Scalar, beta), (Scalar, alpha), (Out, out),
               (int8_t, cubeMathType)) {
  require(mat1.rank() == 2, "mat1 must be a matrix");
  require_float_product(mat1, mat2, out, cubeMathType);
  require_dtype(self, {mat1.dtype});
  require(beta.value == 1 && alpha.value == 1, "only a beta and an alpha of 1 are modelled");
  return [=, bias = self.broadcast(out.shape)] { multiply(mat1, columns_of(mat2), bias, out); };
}

ACLNN_OPERATOR(aclnnWeightQuantBatchMatmulV2, kEntry, (In, x), (In, weight), (In, antiquantScale),
               (MaybeIn, antiquantOffset), (MaybeIn, quantScale), (MaybeIn, quantOffset), (MaybeIn, bias),
               (int32_t, antiquantGroupSize), (Out, y)) {
  if (weight.dtype == ACL_FLOAT) {  // Eight e2m1 in each word, as torch_npu passes them.
    require(is_transposed(weight), "only words along the depth are modelled");
    In bytes = weight;
    bytes.dtype = ACL_FLOAT4_E2M1;
    bytes.shape[0] *= 4;
    bytes.strides[1] *= 4;
    return plan_aclnnWeightQuantBatchMatmulV2(x, bytes, antiquantScale, antiquantOffset, quantScale, quantOffset, bias,
                                              antiquantGroupSize, y);
  }
  const bool is_int8 = weight.dtype == ACL_INT8, is_mx = weight.dtype == ACL_FLOAT4_E2M1;
  require_filled({x, weight});
  require_absent({antiquantOffset, quantScale, quantOffset});
  require_contiguous({x, bias, y});
  require_dtype(x, {ACL_BF16, ACL_FLOAT16});
  require_dtype(weight, {ACL_INT8, ACL_FLOAT8_E4M3FN, ACL_FLOAT4_E2M1});
  require(is_int8 || chip() == k950, "only the 950 has FP8 and FP4");
  require(x.rank() == 2, "x must be a matrix");
  const int64_t depth = x.size(1), width = weight.size(1), group = antiquantGroupSize;
  require_form(weight, weight.dtype, {is_mx ? depth / 2 : depth, width});
  require(is_transposed(weight) || (!is_mx && weight.contiguous()), "weight must be contiguous, or a transposed view");
  require_short(depth);
  require_short(width);
  require_form(bias, is_int8 ? wide_bias(x) : x.dtype, {width});
  require_form(y, x.dtype, {x.size(0), width});
  require(is_mx ? group == 32 : group == 0 || (is_int8 && group % 32 == 0 && group > 0 && group < depth),
          "no kernel for antiquantGroupSize");
  if (group) {
    require_form(antiquantScale, is_mx ? ACL_FLOAT8_E8M0 : x.dtype, {ceil_div(depth, group), width});
    require(is_transposed(weight) ? is_transposed(antiquantScale) : antiquantScale.contiguous(),
            "antiquantScale must be laid out as weight is");
  } else {
    require_form(antiquantScale, x.dtype, {is_int8 && antiquantScale.elements() == 1 ? 1 : width});
    require_contiguous({antiquantScale});
  }
  return [=] {
    const Tensor scales = group ? Tensor(antiquantScale) : antiquantScale.broadcast({1, width});
    std::vector<Row> columns = columns_of(weight);
    for (int64_t n = 0; n < width; ++n) {
      if (is_mx) columns[n] = unpacked(columns[n]);
      for (int64_t k = 0; k < depth; ++k) columns[n].at(k) *= scales.at({group ? k / group : 0, n});
    }
    multiply(x, columns, bias, y);
  };
}

// Rows past the last group are left unwritten.
ACLNN_OPERATOR(aclnnGroupedMatmulV4, kGrouped, (List, x), (List, weight), (MaybeList, bias), (MaybeList, scale),
               (MaybeList, offset), (MaybeList, antiquantScale), (MaybeList, antiquantOffset),
               (MaybeList, perTokenScale), (In, groupList), (MaybeList, activationInput),
               (MaybeList, activationQuantScale), (MaybeList, activationQuantOffset), (int64_t, splitItem),
               (int64_t, groupType), (int64_t, groupListType), (int64_t, actType), (OutList, out),
               (MaybeList, activationFeatureOut), (MaybeList, dynQuantScaleOut)) {
  require_absent({scale, offset, perTokenScale, activationInput, activationQuantScale, activationQuantOffset,
                  activationFeatureOut, dynQuantScaleOut});
  require(splitItem == 3 && groupType == 0 && groupListType == 1 && actType == 0, "only counts of rows are modelled");
  require_filled({x, weight});
  require_contiguous({x, bias, antiquantScale, antiquantOffset, groupList, out});
  require_dtype(x, {ACL_BF16, ACL_FLOAT16, ACL_FLOAT});
  require(x.rank() == 2, "x must be a matrix");
  const int64_t groups = weight.size(0), width = weight.size(2);
  require(groups <= 1024, "there are at most 1024 groups");
  require_form(weight, weight.dtype, {groups, x.size(1), width});
  require_short(x.size(1));
  if (!is_transposed(weight)) require_short(width);
  if (weight.dtype == x.dtype) {
    require_absent({antiquantScale, antiquantOffset});
  } else {
    require_dtype(x, {ACL_BF16, ACL_FLOAT16});
    require(weight.dtype == ACL_INT8 || (weight.dtype == ACL_FLOAT8_E4M3FN && chip() == k950), "no kernel for weight");
    require(weight.contiguous() || is_transposed(weight), "weight must be contiguous, or a transposed view");
    require(antiquantScale.present, "antiquantScale is required");
    require(antiquantOffset || chip() == k950, "antiquantOffset is required on A2 and A3");
    require(!antiquantOffset || weight.dtype == ACL_INT8, "FP8 weights have no offset");
    for (const Tensor& each : {antiquantScale, antiquantOffset}) require_form(each, x.dtype, {groups, width});
  }
  require_form(bias, wide_bias(x), {groups, width});
  require_form(groupList, ACL_INT64, {groups});
  require_form(out, x.dtype, {x.size(0), width});
  return [=] {
    for (int64_t g = 0, start = 0; g < groups; start += groupList.integer({g++})) {
      const int64_t count = groupList.integer({g});
      std::vector<Row> columns = columns_of(weight[g]);
      for (int64_t n = 0; antiquantScale && n < width; ++n) {
        const double shift = antiquantOffset ? antiquantOffset.at({g, n}) : 0, factor = antiquantScale.at({g, n});
        for (double& value : columns[n]) value = (value + shift) * factor;
      }
      multiply(x.narrowed(start, count), columns, bias ? bias[g] : Tensor(), out.narrowed(start, count));
    }
  };
}

ACLNN_OPERATOR(aclnnGroupedMatmulV5, kGrouped, (List, x), (List, weight), (MaybeList, bias), (MaybeList, scale),
               (MaybeList, offset), (MaybeList, antiquantScale), (MaybeList, antiquantOffset),
               (MaybeList, perTokenScale), (In, groupList), (MaybeList, activationInput),
               (MaybeList, activationQuantScale), (MaybeList, activationQuantOffset), (int64_t, splitItem),
               (int64_t, groupType), (int64_t, groupListType), (int64_t, actType), (MaybeInts, tuningConfig),
               (OutList, out), (MaybeList, activationFeatureOut), (MaybeList, dynQuantScaleOut)) {
  return plan_aclnnGroupedMatmulV4(x, weight, bias, scale, offset, antiquantScale, antiquantOffset, perTokenScale,
                                   groupList, activationInput, activationQuantScale, activationQuantOffset, splitItem,
                                   groupType, groupListType, actType, out, activationFeatureOut, dynQuantScaleOut);
}
