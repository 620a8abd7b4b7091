// `mm` and `addmm` for `accelerate`, on `linear` or on PyTorch's own kernels. They give None for a call that PyTorch
// may refuse or warn about, and `_torch/overrides.py` then makes that call, so that its words and error class survive.
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>
#include <utility>

#include "call.h"
#include "choice.h"

namespace mie_torch {
namespace {

using torch::headeronly::ScalarType;
using torch::stable::detail::from;
using torch::stable::detail::to;

Tensor empty_matrix(int64_t rows, int64_t columns, ScalarType dtype) {
  return empty_on_cpu({rows, columns}, {columns, 1}, dtype);
}

Tensor dense_copy(const Tensor& matrix, ScalarType dtype) {
  Tensor copy = empty_matrix(matrix.size(0), matrix.size(1), dtype);
  return torch::stable::copy_(copy, matrix);
}

// The library refuses elements that straddle their size, which a checkpoint mapped from its file may have.
bool is_aligned(const Tensor& tensor) {
  int32_t dtype = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &dtype));
  return reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % aoti_torch_dtype_element_size(dtype) == 0;
}

// out = beta * addend + alpha * tokens x weight
struct Product {
  std::optional<Tensor> addend;
  Tensor tokens, weight;
  double beta, alpha;
  std::optional<Tensor> out;

  std::optional<Tensor> run() const {
    if (!is_plain()) {
      count(Work::kProduct, Outcome::kArguments);
      return std::nullopt;
    }
    const int64_t rows = tokens.size(0), depth = tokens.size(1), columns = weight.size(1);
    Problem problem{Work::kProduct, tokens.scalar_type(), 1, rows, columns, depth};
    problem.is_transposed = depth == 1 || weight.stride(0) != 1;
    problem.is_by_column = depth > 1 && tokens.stride(1) != 1;
    // A copy of the weight pays only against PyTorch's 16-bit kernels, and for several rows.
    const bool is_usable = (problem.dtype != ScalarType::Float && rows >= 8) || is_aligned(weight);
    if (!is_usable) count(Work::kProduct, Outcome::kArguments);
    const bool is_ours = is_usable && is_chosen(problem);
    if (!is_ours && !is_real(problem.dtype)) return std::nullopt;
    const Tensor result = out ? *out : empty_matrix(rows, columns, problem.dtype);
    if (is_ours && attempt(Work::kProduct, [&] { serve(problem, result); })) return result;
    // These reach PyTorch's kernels without the dispatcher.
    const AOTITorchError failure =
        addend ? aoti_torch_cpu_addmm_out(result.get(), addend->get(), tokens.get(), weight.get(), beta, alpha)
               : aoti_torch_cpu_mm_out(result.get(), tokens.get(), weight.get());
    return failure ? std::nullopt : std::optional(result);
  }

 private:
  static bool is_real(ScalarType dtype) {
    return dtype == ScalarType::Float || dtype == ScalarType::BFloat16 || dtype == ScalarType::Half ||
           dtype == ScalarType::Double;
  }

  // With an alpha of 0, PyTorch may not read the factors, whose NaN then does not show.
  bool is_plain() const {
    if (tokens.dim() != 2 || weight.dim() != 2) return false;
    const ScalarType dtype = tokens.scalar_type();
    const int64_t sizes[] = {tokens.size(0), weight.size(1)};
    const auto broadcasts = [&](const Tensor& term) {
      const auto own = term.sizes();
      const auto fits = [](int64_t size, int64_t wanted) { return size == wanted || size == 1; };
      return own.size() <= 2 && std::equal(own.begin(), own.end(), std::end(sizes) - own.size(), fits);
    };
    const auto holds_result = [&](const Tensor& place) {
      return place.sizes().equals({sizes, 2}) && place.stride(0) > 0 && place.stride(1) > 0;
    };
    return weight.scalar_type() == dtype && weight.size(0) == tokens.size(1) && tokens.numel() > 0 && sizes[1] > 0 &&
           (!addend || (addend->scalar_type() == dtype && broadcasts(*addend))) &&
           (!out || (out->scalar_type() == dtype && holds_result(*out))) && static_cast<float>(alpha) != 0 &&
           std::isfinite(static_cast<float>(alpha)) && std::isfinite(static_cast<float>(beta));
  }

  // Whether `linear` can take the addend as its bias.
  bool adds_one_row() const {
    const int64_t rank = addend->dim();
    return beta == 1 && rank > 0 && is_aligned(*addend) && addend->size(rank - 1) == weight.size(1) &&
           (rank == 1 || addend->size(0) == 1 || addend->stride(0) == 0);
  }

  // Any other sum is made in f32 too, and rounded once. A beta of 0 hides the addend's NaN.
  void serve(const Problem& problem, Tensor result) const {
    const bool adds = addend && beta != 0, is_fused = alpha == 1 && (!adds || adds_one_row());
    const ScalarType dtype = is_fused ? problem.dtype : ScalarType::Float;
    const bool is_direct = is_fused && result.is_contiguous();
    Tensor sums = is_direct ? result : empty_matrix(problem.rows, problem.columns, dtype);
    multiply(problem.is_by_column || dtype != problem.dtype ? dense_copy(tokens, dtype) : tokens, problem.is_transposed,
             adds && is_fused, sums);
    AtenTensorHandle next = nullptr;
    if (alpha != 1) {
      TORCH_ERROR_CODE_CHECK(aoti_torch_cpu_mul_Scalar(sums.get(), alpha, &next));
      sums = Tensor(next);
    }
    if (adds && !is_fused) {
      TORCH_ERROR_CODE_CHECK(aoti_torch_cpu_add_Tensor(sums.get(), addend->get(), beta, &next));
      sums = Tensor(next);
    }
    if (!is_direct) torch::stable::copy_(result, sums);
  }

  void multiply(const Tensor& left, bool is_transposed, bool has_bias, const Tensor& sums) const {
    const mie_tensor x = describe(left, false), output = describe(sums, true);
    const bool is_in_place = (!is_transposed || weight.stride(1) == 1) && is_aligned(weight);
    const Tensor right = is_in_place ? weight : dense_copy(weight, weight.scalar_type());
    is_transposed |= !is_in_place;
    mie_tensor stored = describe(right, false), bias{};
    int64_t shape[] = {stored.shape[1], stored.shape[0]}, strides[] = {stored.strides[1], stored.strides[0]};
    if (!is_transposed) stored.shape = shape, stored.strides = strides;
    auto args = defaults(mie_linear_init);
    args.x = &x, args.weight = &stored, args.transposed = is_transposed;
    if (has_bias) {
      bias = describe(*addend, false);
      if (bias.ndim == 2) --bias.ndim, ++bias.shape, ++bias.strides;
      args.bias = &bias;
    }
    advise_huge_pages(output);
    const mie_context context = cpu_context();
    check(mie_linear(&context, &args, &output, 1));
  }
};

using Optional = std::optional<Tensor>;

void mm(StableIValue* stack, uint64_t, uint64_t) {
  const Product product{std::nullopt, to<Tensor>(stack[0]), to<Tensor>(stack[1]), 0, 1, to<Optional>(stack[2])};
  stack[0] = from(product.run());
}

void addmm(StableIValue* stack, uint64_t, uint64_t) {
  const Product product{to<Tensor>(stack[0]), to<Tensor>(stack[1]), to<Tensor>(stack[2]),
                        to<double>(stack[3]), to<double>(stack[4]), to<Optional>(stack[5])};
  stack[0] = from(product.run());
}

// Decoding is mostly `mm`, where a trip through Python would take a third of the gain.
void aten_mm(StableIValue* stack, uint64_t, uint64_t) {
  const Product product{std::nullopt, to<Tensor>(stack[0]), to<Tensor>(stack[1]), 0, 1, std::nullopt};
  Optional result = product.run();
  if (!result) {
    StableIValue words[] = {from(product.tokens), from(product.weight)};
    if (torch_call_dispatcher("mie_ops_private::stock_mm", "", words, TORCH_ABI_VERSION))
      throw std::runtime_error(last_torch_error());
    result = to<Tensor>(words[0]);
    if (result->dim() == 1)
      throw std::runtime_error(std::string(static_cast<const char*>(result->const_data_ptr()), result->numel()));
  }
  stack[0] = from(*result);
}

void replace_mm(StableIValue* stack, uint64_t, uint64_t) {
  using torch::stable::detail::StableLibrary;
  static StableLibrary* library = nullptr;  // never destroyed at exit, when threads may still run
  delete std::exchange(library, nullptr);
  if (!to<bool>(stack[0])) return;
  library = new StableLibrary(StableLibrary::Kind::IMPL, "aten", "CPU", __FILE__, __LINE__);
  library->impl("mm", aten_mm);
}

}  // namespace
}  // namespace mie_torch

STABLE_TORCH_LIBRARY_FRAGMENT(mie_ops_private, m) {
  m.def("mm(Tensor self, Tensor mat2, *, Tensor? out=None) -> Tensor?");
  m.def("addmm(Tensor self, Tensor mat1, Tensor mat2, *, float beta=1., float alpha=1., Tensor? out=None) -> Tensor?");
  m.def("replace_mm(bool is_replaced) -> ()");
  // Python's kernel gives PyTorch's matrix, or a vector of its error's bytes, which the C interface would lose.
  m.def("stock_mm(Tensor self, Tensor mat2) -> Tensor");
}
STABLE_TORCH_LIBRARY_IMPL(mie_ops_private, CompositeExplicitAutograd, m) {
  m.impl("replace_mm", mie_torch::replace_mm);
}
STABLE_TORCH_LIBRARY_IMPL(mie_ops_private, CPU, m) {
  m.impl("mm", mie_torch::mm);
  m.impl("addmm", mie_torch::addmm);
}
