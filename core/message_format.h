#pragma once

// What a compressed message of n gradients holds. It is padded to a multiple of 16 bytes.
//
//   bf16: n values, rounded to nearest.
//   int8: n codes, then one byte for each block of 16 elements: the fp32 exponent of the block's scale.
//
// An int8 element stands for code * scale, and the scale is the least power of two with which the block's
// finite values fit in [-127, 127]. A value goes to one of its two neighbours, to the nearer more often. So
// it is right on average, however small it is beside the rest of its block, and zero stays zero.

#include <bit>
#include <cstdint>

#include "core/tensor.h"
#include "core/transport.h"

namespace strata {

// Slabs and shards start at multiples of it. So do the rows of any real model's matrices, and the large
// gradient of a frequent token never shares a scale with that of a rare one.
constexpr int64_t kMessageBlock = 16;

constexpr int64_t kMessageAlignmentBytes = 16;

constexpr int64_t block_bytes(Transport format) {
  return format == Transport::int8 ? kMessageBlock + 1 : kMessageBlock * (format == Transport::bf16 ? 2 : 4);
}

constexpr int64_t message_words(Transport format, int64_t elements) {
  return round_up(elements / kMessageBlock * block_bytes(format), kMessageAlignmentBytes) / 4;
}

// The rest has no branches, so that the CPU's loops over it become vector code.

constexpr int32_t kNotFiniteCode = -128;  // stands for NaN
constexpr int32_t kInfinityBits = 0x7f800000;

// All ones for a finite value, and else zero.
constexpr int32_t finite_mask(float value) {
  return ((std::bit_cast<int32_t>(value) & INT32_MAX) - kInfinityBits) >> 31;
}

// The bits of |value|, which order as the magnitudes do. Zero for a value that is not finite.
constexpr int32_t finite_magnitude(float value) {
  return std::bit_cast<int32_t>(value) & INT32_MAX & finite_mask(value);
}

// From a block's largest finite_magnitude. The addition carries into the exponent above 127 / 64.
constexpr int32_t scale_exponent(int32_t largest) {
  const int32_t exponent = ((largest + 0x1ffff) >> 23) - 6;
  return exponent < 1 ? 1 : exponent;
}

// The quotient has 23 bits after the point, to which as many random ones are added.
constexpr int32_t code_of(float value, int32_t exponent, uint32_t random) {
  const int32_t mask = finite_mask(value);
  const float finite = std::bit_cast<float>(std::bit_cast<int32_t>(value) & mask);
  const auto quotient = static_cast<int32_t>(finite * std::bit_cast<float>((254 - exponent) << 23) * 0x1p23F);
  return ((quotient + static_cast<int32_t>(random >> 9)) >> 23) | (kNotFiniteCode & ~mask);
}

constexpr float value_of(int32_t code, int32_t exponent) {
  const float value = static_cast<float>(code) * std::bit_cast<float>(exponent << 23);
  return std::bit_cast<float>(std::bit_cast<int32_t>(value) | (code == kNotFiniteCode ? INT32_MAX : 0));
}

}  // namespace strata
