#include "core/dtype.h"

#include <bit>
#include <cmath>

#include "core/error.h"

namespace strata {
namespace {

float f16_to_float(uint16_t value) {
  const uint32_t sign = static_cast<uint32_t>(value & 0x8000U) << 16;
  const uint32_t shifted = static_cast<uint32_t>(value & 0x7fffU) << 13;
  if ((value & 0x7c00U) == 0x7c00U) return std::bit_cast<float>(sign | shifted | 0x7f800000U);
  // The product moves the exponent bias from 15 to 127, and normalises a subnormal.
  return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(std::bit_cast<float>(shifted) * 0x1p112F));
}

uint16_t float_to_f16(float value) {
  const auto sign = static_cast<uint16_t>((std::bit_cast<uint32_t>(value) >> 16) & 0x8000U);
  const float magnitude = std::fabs(value);
  if (std::isnan(value)) return 0x7fff;
  if (magnitude >= 65520.0F) return sign | 0x7c00U;
  if (magnitude < 0x1p-14F) return sign | static_cast<uint16_t>(std::nearbyint(magnitude * 0x1p24F));
  const uint32_t bits = std::bit_cast<uint32_t>(magnitude) - (112U << 23);
  return sign | static_cast<uint16_t>((bits + 0xfffU + ((bits >> 13) & 1U)) >> 13);
}

template <float (*widen)(uint16_t)>
void decode_halves(const char* stored, int64_t count, float* values) {
  for (int64_t i = 0; i < count; ++i) {
    uint16_t half = 0;
    std::memcpy(&half, stored + 2 * i, 2);
    values[i] = widen(half);
  }
}

template <uint16_t (*narrow)(float)>
void encode_halves(const float* values, int64_t count, char* stored) {
  // Runs of a fixed length, through a buffer, are what the compiler vectorises. `stored` may overlap
  // `values`.
  constexpr int64_t kRun = 64;
  uint16_t halves[kRun];
  for (; count >= kRun; count -= kRun, values += kRun, stored += sizeof halves) {
    for (int64_t i = 0; i < kRun; ++i) halves[i] = narrow(values[i]);
    std::memcpy(stored, halves, sizeof halves);
  }
  for (int64_t i = 0; i < count; ++i) halves[i] = narrow(values[i]);
  if (count > 0) std::memcpy(stored, halves, count * sizeof(uint16_t));
}

}  // namespace

std::string_view name_of(DType dtype) {
  constexpr std::string_view names[] = {"fp32", "bf16", "fp16", "int32", "fp64",
                                        "int8", "int8", "e4m3", "e5m2"};
  return names[static_cast<int>(dtype)];
}

void decode_floats(const void* stored, DType dtype, int64_t count, float* values) {
  const auto* bytes = static_cast<const char*>(stored);
  if (dtype == DType::bf16) return decode_halves<bf16_to_float>(bytes, count, values);
  if (dtype == DType::f16) return decode_halves<f16_to_float>(bytes, count, values);
  STRATA_CHECK(dtype == DType::f32);
  if (count > 0) std::memcpy(values, stored, count * sizeof(float));
}

void encode_floats(const float* values, DType dtype, int64_t count, void* stored) {
  auto* bytes = static_cast<char*>(stored);
  if (dtype == DType::bf16) return encode_halves<float_to_bf16>(values, count, bytes);
  if (dtype == DType::f16) return encode_halves<float_to_f16>(values, count, bytes);
  STRATA_CHECK(dtype == DType::f32);
  if (count > 0) std::memcpy(stored, values, count * sizeof(float));
}

}  // namespace strata
