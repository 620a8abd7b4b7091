// Element types and their conversion to and from double.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/tensor.h"

namespace standin {
namespace {

/// A binary float narrower than f32.
struct SmallFloat {
  int exponent_bits, mantissa_bits;
  bool has_infinity;
  Row decoded;

  SmallFloat(int exponent, int mantissa, bool infinity)
      : exponent_bits(exponent), mantissa_bits(mantissa), has_infinity(infinity) {
    for (uint32_t bits = 0; bits < 2 * sign(); ++bits) {
      decoded.push_back(std::copysign(magnitude(bits & nan()), bits & sign() ? -1.0 : 1.0));
    }
  }

  uint32_t sign() const { return 1u << (exponent_bits + mantissa_bits); }
  uint32_t nan() const { return sign() - 1; }
  uint32_t overflow() const { return has_infinity ? sign() - (1u << mantissa_bits) : nan(); }
  int least_exponent() const { return 2 - (1 << (exponent_bits - 1)); }

  double magnitude(uint32_t bits) const {
    if (bits >= overflow()) return has_infinity && bits == overflow() ? INFINITY : NAN;
    const int binade = std::max(static_cast<int>(bits >> mantissa_bits) - 1, 0);
    return std::ldexp(bits - (binade << mantissa_bits), binade + least_exponent() - mantissa_bits);
  }

  uint32_t encode(double value) const {
    if (std::isnan(value)) return nan();
    const uint32_t sign_bit = std::signbit(value) ? sign() : 0;
    if (std::isinf(value)) return sign_bit | overflow();
    const int exponent = std::max(std::ilogb(value), least_exponent());
    const double steps = std::nearbyint(std::ldexp(std::abs(value), mantissa_bits - exponent));
    const auto bits = ((exponent - least_exponent()) << mantissa_bits) + static_cast<uint32_t>(steps);
    return sign_bit | std::min(bits, overflow());
  }
};

const SmallFloat& kHalf = *new SmallFloat(5, 10, true);
const SmallFloat& kBrain = *new SmallFloat(8, 7, true);
const SmallFloat& kE4m3 = *new SmallFloat(4, 3, false);

template <class Value>
Value read(const uint8_t* bytes) {
  Value value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

template <class Value>
void write(uint8_t* bytes, Value value) {
  std::memcpy(bytes, &value, sizeof value);
}

struct Type {
  aclDataType dtype;
  const char* name;
  size_t size;
};

constexpr Type kTypes[] = {{ACL_BF16, "bf16", 2},          {ACL_FLOAT16, "f16", 2},      {ACL_FLOAT, "f32", 4},
                           {ACL_INT32, "i32", 4},          {ACL_INT64, "i64", 8},        {ACL_INT8, "i8", 1},
                           {ACL_UINT8, "u8", 1},           {ACL_BOOL, "bool", 1},        {ACL_DOUBLE, "f64", 8},
                           {ACL_FLOAT8_E4M3FN, "e4m3", 1}, {ACL_FLOAT8_E8M0, "e8m0", 1}, {ACL_FLOAT4_E2M1, "e2m1", 1}};

const Type& type(aclDataType dtype) {
  for (const Type& known : kTypes) {
    if (known.dtype == dtype) return known;
  }
  fail(ACLNN_ERR_PARAM_INVALID, "unknown data type " + std::to_string(dtype));
}

}  // namespace

size_t element_size(aclDataType dtype) { return type(dtype).size; }
std::string to_text(aclDataType dtype) { return type(dtype).name; }

double load(aclDataType dtype, const uint8_t* bytes) {
  switch (dtype) {
    case ACL_BF16:
      return kBrain.decoded[read<uint16_t>(bytes)];
    case ACL_FLOAT16:
      return kHalf.decoded[read<uint16_t>(bytes)];
    case ACL_FLOAT8_E4M3FN:
      return kE4m3.decoded[*bytes];
    case ACL_FLOAT8_E8M0:
      return *bytes == 0xff ? NAN : std::ldexp(1.0, *bytes - 127);
    case ACL_FLOAT:
      return read<float>(bytes);
    case ACL_DOUBLE:
      return read<double>(bytes);
    case ACL_INT64:
      return static_cast<double>(read<int64_t>(bytes));
    case ACL_INT32:
      return read<int32_t>(bytes);
    case ACL_INT8:
      return read<int8_t>(bytes);
    default:
      return *bytes;
  }
}

Row field(const Row& bytes, int64_t start, int64_t count, aclDataType dtype) {
  const std::vector<uint8_t> raw(bytes.begin(), bytes.end());
  Row values;
  for (int64_t at = 0; at < count; ++at) values.push_back(load(dtype, &raw.at(start + at * element_size(dtype))));
  return values;
}

Row dequantised(Row values, const Row& scales, const Row& rope) {
  for (size_t at = 0; at < values.size(); ++at) values[at] *= scales[at * scales.size() / values.size()];
  values.insert(values.end(), rope.begin(), rope.end());
  return values;
}

void store(aclDataType dtype, uint8_t* bytes, double value) {
  const auto whole = [&] { return std::abs(value) < 0x1p63 ? static_cast<int64_t>(value) : INT64_MIN; };
  switch (dtype) {
    case ACL_BF16:
      return write<uint16_t>(bytes, kBrain.encode(value));
    case ACL_FLOAT16:
      return write<uint16_t>(bytes, kHalf.encode(value));
    case ACL_FLOAT8_E4M3FN:
      return write<uint8_t>(bytes, kE4m3.encode(value));
    case ACL_FLOAT:
      return write<float>(bytes, value);
    case ACL_DOUBLE:
      return write<double>(bytes, value);
    case ACL_INT64:
      return write<int64_t>(bytes, whole());
    case ACL_INT32:
      return write<int32_t>(bytes, whole());
    case ACL_BOOL:
      return write<uint8_t>(bytes, value != 0);
    default:
      return write<uint8_t>(bytes, whole());
  }
}

}  // namespace standin
