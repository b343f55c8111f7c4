#include "core/fp8_ops.h"

#include <cmath>
#include <limits>

namespace strata {

// e5m2 follows IEEE 754. e4m3 has no infinity, and only its last magnitude is NaN.
float decode_fp8(uint8_t code, DType dtype) {
  const bool is_e4m3 = dtype == DType::e4m3;
  const int digits = is_e4m3 ? 3 : 2, bias = is_e4m3 ? 7 : 15;
  const int magnitude = code & 0x7f, exponent = magnitude >> digits, fraction = magnitude % (1 << digits);
  if (magnitude > (is_e4m3 ? 0x7e : 0x7c)) return std::numeric_limits<float>::quiet_NaN();
  float value = exponent == 0
                    ? std::ldexp(static_cast<float>(fraction), 1 - bias - digits)
                    : std::ldexp(static_cast<float>(fraction + (1 << digits)), exponent - bias - digits);
  if (value > largest_fp8(dtype)) value = std::numeric_limits<float>::infinity();
  return (code & 0x80) == 0 ? value : -value;
}

}  // namespace strata
