#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>

namespace strata {

constexpr int64_t kMiB = int64_t{1} << 20;
constexpr int64_t kGiB = int64_t{1} << 30;

// Kernels compute on f32 and bf16. f16 appears only in files, i32 in token ids and f64 in sums.
// An optimizer's moments may be in the blocks of core/dynamic8.h. e4m3 and e5m2 are the two kinds of FP8: see
// core/fp8_ops.h.
enum class DType : uint8_t { f32, bf16, f16, i32, f64, dynamic8, unsigned_dynamic8, e4m3, e5m2 };

constexpr bool is_fp8(DType dtype) {
  return dtype == DType::e4m3 || dtype == DType::e5m2;
}

constexpr int64_t kDynamic8Elements = 256;

// Whether its elements come in blocks, each of which starts with an fp32 scale.
constexpr bool has_scales(DType dtype) {
  return dtype == DType::dynamic8 || dtype == DType::unsigned_dynamic8;
}

// Of one element, without its block's scale.
constexpr int64_t size_of(DType dtype) {
  if (has_scales(dtype) || is_fp8(dtype)) return 1;
  return dtype == DType::f64 ? 8 : dtype == DType::bf16 || dtype == DType::f16 ? 2 : 4;
}

constexpr int64_t block_elements(DType dtype) {
  return has_scales(dtype) ? kDynamic8Elements : 1;
}

// These three count the scales too. The first two take whole blocks.
constexpr int64_t bytes_for(DType dtype, int64_t elements) {
  return has_scales(dtype) ? elements / kDynamic8Elements * (kDynamic8Elements + 4)
                           : elements * size_of(dtype);
}
constexpr int64_t elements_in(DType dtype, int64_t bytes) {
  return has_scales(dtype) ? bytes / (kDynamic8Elements + 4) * kDynamic8Elements : bytes / size_of(dtype);
}
constexpr double mean_size_of(DType dtype) {
  return static_cast<double>(bytes_for(dtype, kDynamic8Elements)) / kDynamic8Elements;
}

std::string_view name_of(DType dtype);

inline float bf16_to_float(uint16_t value) {
  const uint32_t bits = static_cast<uint32_t>(value) << 16;
  float result = 0;
  std::memcpy(&result, &bits, sizeof result);
  return result;
}

// Rounds to nearest, ties to even. NaN stays NaN.
inline uint16_t float_to_bf16(float value) {
  uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  if ((bits & 0x7fffffffU) > 0x7f800000U) return 0x7fff;
  return static_cast<uint16_t>((bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16);
}

// Convert `count` elements in host memory between fp32 and f32, bf16 or f16. `stored` may be unaligned.
void decode_floats(const void* stored, DType dtype, int64_t count, float* values);
void encode_floats(const float* values, DType dtype, int64_t count, void* stored);

}  // namespace strata
