// Declares an aclnn operator: its two exported calls, the decoding of its arguments, and checks of its limits.
#pragma once

#include <optional>
#include <type_traits>

#include "base/descriptors.h"

namespace standin {

/// What an operator does once its stream reaches it.
using Kernel = std::function<void()>;

// The kinds of argument. `Maybe` ones may be null. `InOut` is a tensor that a small operator overwrites.
struct In : Tensor {};
struct MaybeIn : Tensor {};
struct Out : Tensor {};
struct MaybeOut : Tensor {};
struct InOut : Tensor {};
// An int8 input in NZ, of the one shape whose bytes are also row-major. All other tensors have a plain format.
struct Fractal : Tensor {};
// Of tensor lists, only those of one tensor are modelled. An empty one is absent.
struct List : Tensor {};
struct MaybeList : Tensor {};
struct OutList : Tensor {};
struct MaybeInts {
  bool present = false;
  Shape values;
};
struct Scalar {
  double value;
};
using Text = std::string;

template <class Decoded>
struct CTypeOf {
  using Type = std::conditional_t<std::is_base_of_v<Tensor, Decoded>, const aclTensor*, Decoded>;
};
template <class Decoded>
  requires std::is_same_v<Decoded, List> || std::is_same_v<Decoded, MaybeList> || std::is_same_v<Decoded, OutList>
struct CTypeOf<Decoded> {
  using Type = const aclTensorList*;
};
template <>
struct CTypeOf<MaybeInts> {
  using Type = const aclIntArray*;
};
template <>
struct CTypeOf<Scalar> {
  using Type = const aclScalar*;
};
template <>
struct CTypeOf<Text> {
  using Type = const char*;
};

enum class Strides { kContiguous, kPaddedPages, kAny };

struct Entry {
  const char* package;
  unsigned chips;
  Strides strides = Strides::kContiguous;
  /// The operator type that selects the kernel, where it is not the entry point's name.
  const char* type = nullptr;
  /// The first call succeeds whatever the tiling makes of the arguments, and the second reports it.
  bool tiles_late = false;
};

/// One first call in progress.
class Call {
 public:
  Call(const char* name, const Entry& entry);

  void decode(const char* name, const aclTensor* raw, In& tensor);
  void decode(const char* name, const aclTensor* raw, MaybeIn& tensor);
  void decode(const char* name, const aclTensor* raw, Out& tensor);
  void decode(const char* name, const aclTensor* raw, MaybeOut& tensor);
  void decode(const char* name, const aclTensor* raw, InOut& tensor);
  void decode(const char* name, const aclTensor* raw, Fractal& tensor);
  void decode(const char* name, const aclTensorList* raw, List& tensor);
  void decode(const char* name, const aclTensorList* raw, MaybeList& tensor);
  void decode(const char* name, const aclTensorList* raw, OutList& tensor);
  void decode(const char* name, const aclIntArray* raw, MaybeInts& list);
  void decode(const char* name, const aclScalar* raw, Scalar& scalar);
  void decode(const char* name, const char* raw, Text& text);
  void decode(const char* name, int64_t raw, int64_t& value);
  void decode(const char* name, int32_t raw, int32_t& value);
  void decode(const char* name, int8_t raw, int8_t& value);
  void decode(const char* name, aclDataType raw, aclDataType& value);
  void decode(const char* name, double raw, double& value);
  void decode(const char* name, bool raw, bool& value);

  /// Checks what the second call depends on, and queues the kernel.
  void launch(void* workspace, uint64_t workspace_size, aclrtStream stream);

  const std::string& name() const { return record_.name; }
  uint64_t workspace_size() const;

  Kernel kernel;
  std::optional<Error> late_failure;

 private:
  struct Borrowed {
    const char* name;
    const void* handle;
    Kind kind;
    uint64_t serial;
  };

  void borrow(const char* name, const void* handle, Kind kind);
  void decode_tensor(const char* name, const aclTensor* raw, bool required, Tensor& tensor, bool is_nz = false);
  void decode_list(const char* name, const aclTensorList* raw, bool required, Tensor& tensor);
  void record(const char* name, const char* c_type, const std::string& value);

  Entry entry_;
  RecordedLaunch record_;
  std::vector<Borrowed> borrowed_;
  std::vector<Tensor> tensors_, outputs_;
  bool in_place_ = false;
};

aclnnStatus first_call(const char* function, const char* name, const Entry& entry, uint64_t* workspace_size,
                       aclOpExecutor** executor, const std::function<Kernel(Call&)>& plan);
aclnnStatus second_call(const char* name, void* workspace, uint64_t workspace_size, aclOpExecutor* executor,
                        aclrtStream stream);

constexpr unsigned kA2A3 = kA2 | kA3;
constexpr unsigned kA2A3And950 = kA2 | kA3 | k950;

/// In a first call this refuses the arguments; in a kernel it is a device fault.
void require(bool holds, const char* rule);
/// These pass an absent tensor.
void require_dtype(const Tensor& tensor, std::initializer_list<aclDataType> allowed);
void require_form(const Tensor& tensor, aclDataType dtype, const Shape& shape);
void require_absent(std::initializer_list<Tensor> tensors);

}  // namespace standin

#define STANDIN_PARENS ()
#define STANDIN_RESCAN_4(...) __VA_ARGS__
#define STANDIN_RESCAN_3(...) STANDIN_RESCAN_4(STANDIN_RESCAN_4(STANDIN_RESCAN_4(STANDIN_RESCAN_4(__VA_ARGS__))))
#define STANDIN_RESCAN_2(...) STANDIN_RESCAN_3(STANDIN_RESCAN_3(STANDIN_RESCAN_3(STANDIN_RESCAN_3(__VA_ARGS__))))
#define STANDIN_RESCAN(...) STANDIN_RESCAN_2(STANDIN_RESCAN_2(__VA_ARGS__))
#define STANDIN_EACH_STEP(apply, first, ...) \
  apply first __VA_OPT__(, STANDIN_EACH_AGAIN STANDIN_PARENS(apply, __VA_ARGS__))
#define STANDIN_EACH_AGAIN() STANDIN_EACH_STEP
/// `apply(a, b), apply(c, d)` from `apply, (a, b), (c, d)`.
#define STANDIN_EACH(apply, ...) STANDIN_RESCAN(STANDIN_EACH_STEP(apply, __VA_ARGS__))

#define STANDIN_DECODED_PARAMETER(type, name) [[maybe_unused]] const type& name
#define STANDIN_C_PARAMETER(type, name) standin::CTypeOf<type>::Type name
#define STANDIN_DECODED(type, name) standin::decoded<type>(call, #name, name)

namespace standin {

template <class Decoded>
Decoded decoded(Call& call, const char* name, typename CTypeOf<Decoded>::Type raw) {
  Decoded value{};
  call.decode(name, raw, value);
  return value;
}

/// Braces evaluate their arguments from left to right, which keeps the record in the prototype's order.
struct InOrder {
  Kernel kernel;
  template <class Plan, class... Arguments>
  InOrder(Plan plan, const Arguments&... arguments) : kernel(plan(arguments...)) {}
};

}  // namespace standin

/// Exports `name` and `name`GetWorkspaceSize with the given (kind, name) arguments. The body that follows sees them
/// decoded, checks them and returns the kernel.
#define ACLNN_OPERATOR(name, entry, ...)                                                                              \
  static Kernel plan_##name(STANDIN_EACH(STANDIN_DECODED_PARAMETER, __VA_ARGS__));                                    \
  extern "C" aclnnStatus name##GetWorkspaceSize(STANDIN_EACH(STANDIN_C_PARAMETER, __VA_ARGS__),                       \
                                                uint64_t* workspaceSize, aclOpExecutor** executor) {                  \
    return first_call(__func__, #name, entry, workspaceSize, executor, [&](Call& call) {                              \
      return InOrder{plan_##name, STANDIN_EACH(STANDIN_DECODED, __VA_ARGS__)}.kernel;                                 \
    });                                                                                                               \
  }                                                                                                                   \
  extern "C" aclnnStatus name(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor, aclrtStream stream) { \
    return second_call(__func__, workspace, workspaceSize, executor, stream);                                         \
  }                                                                                                                   \
  static Kernel plan_##name(STANDIN_EACH(STANDIN_DECODED_PARAMETER, __VA_ARGS__))
