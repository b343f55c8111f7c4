#pragma once

// The 8-bit form of an optimizer's moments, which is that of bitsandbytes' AdamW8bit. A value is the level of
// its code times the scale of its block, which was the block's largest magnitude when it was encoded.
//
// Levels are the "dynamic map". For i from 0 to 6, [0.1, 1] is cut into 2^i equal parts, and their midpoints
// times 10^(i - 6) are levels, with either sign. So are 0 and 1, but not -1. The unsigned map has twice the
// parts instead of the negative levels. Codes number the levels in rising order.
//
// The nearest level is taken, with one exception that bitsandbytes does not make: in the unsigned map nothing
// positive becomes 0. It spans 6.5 decades, as the signed one does, but holds squares. So beside a gradient
// 2,500 times as large, v would round to 0 while m did not, and the next update would be up to m / epsilon.
//
// All back ends do the fp32 operations below. No product feeds a sum, so no compiler can fuse any.

#include <bit>
#include <cstdint>
#include <span>

#include "core/dtype.h"

namespace strata {

// As it lies in memory and in checkpoints. All zeros stand for zeros.
struct Dynamic8Block {
  float scale;
  uint8_t codes[kDynamic8Elements];
};
static_assert(sizeof(Dynamic8Block) == bytes_for(DType::dynamic8, kDynamic8Elements));

// The levels are not listed, since arithmetic is quicker in vectors. A level's *ordinal* n counts from
// zero's, which is 0 if signed and 1 if not. Then (n + 0.5) / kSplit is fraction * 2^decade, with a fraction
// in [1, 2), and the level is (fraction - 8/9) * 0.9 * 10^(decade - 6). Level 1 starts decade 7, and 0 is in
// decade -1.
template <bool Signed>
struct DynamicMap {
  static constexpr int kDecades = 8;
  static constexpr int kSplit = Signed ? 1 : 2;   // the parts of decade 0
  static constexpr int kZero = Signed ? 127 : 0;  // the code
  static constexpr int kFirstOrdinal = kSplit - 1;
  static constexpr float kOffset = 8.0F / 9;
  static constexpr float kLeastShare = 0.112F,
                         kMostShare = 1.11F;  // plus kOffset: in the first and last part

  // A line through the exponent of an x in [0, 1] gives about log10(x) + 7.4, and so the nearest border.
  static constexpr int kGuessSlope = 77, kGuessIntercept = 7846, kGuessUnit = 8;

  float widths[kDecades];  // 0.9 * 10^(decade - 6)
  float inverse_widths[kDecades];
  float borders[kDecades];  // halfway between a decade's first level and the level below

  static constexpr DynamicMap make() {
    DynamicMap map = {};
    double top = 1e-6, below = 0;
    for (int decade = 0; decade < kDecades; ++decade, top *= 10) {
      const double half_part = 0.45 * top / (kSplit << decade);
      map.widths[decade] = static_cast<float>(0.9 * top);
      map.inverse_widths[decade] = static_cast<float>(1 / (0.9 * top));
      map.borders[decade] = static_cast<float>((below + (decade == 7 ? 1 : top / 10 + half_part)) / 2);
      below = top - half_part;
    }
    return map;
  }

  constexpr float level(int code) const {
    const int distance = code < kZero ? kZero - code : code - kZero;
    if (distance == 0) return 0;
    const auto bits = std::bit_cast<uint32_t>(static_cast<float>(2 * (distance + kFirstOrdinal) + 1));
    const float fraction = std::bit_cast<float>((bits & 0x7fffffU) | 0x3f800000U);
    const float magnitude = (fraction - kOffset) * widths[(bits >> 23) - 127 - kSplit];
    return code < kZero ? -magnitude : magnitude < 1 ? magnitude : 1;
  }

  // Of a finite value in a block, given inverse_of_scale.
  constexpr int code(float value, float inverse) const {
    const float x = (value < 0 ? -value : value) * inverse;
    const int exponent = static_cast<int>(std::bit_cast<uint32_t>(x) >> 23) & 0xff;
    const int guess = (exponent * kGuessSlope - kGuessIntercept) >> kGuessUnit;
    const int border = guess < 0 ? 0 : guess;
    const int decade = border - (x < borders[border] ? 1 : 0);
    const float share = x * inverse_widths[decade & 7];
    const float fraction = (share < kLeastShare  ? kLeastShare
                            : share > kMostShare ? kMostShare
                                                 : share) +
                           kOffset;
    const int ordinal = static_cast<int>(fraction * static_cast<float>(kSplit << (decade + 1))) >> 1;
    if (Signed) return value < 0 ? kZero - (ordinal < kZero ? ordinal : kZero) : kZero + ordinal;
    return ordinal > kFirstOrdinal ? ordinal - kFirstOrdinal : value > 0 ? 1 : 0;
  }
};

template <bool Signed>
inline constexpr DynamicMap<Signed> kDynamicMap = DynamicMap<Signed>::make();

// It stays finite, so a block of subnormal values fades faster than they would.
constexpr float inverse_of_scale(float scale) {
  return 1 / (scale > 0x1p-126F ? scale : 0x1p-126F);
}

// For the host, outside kernels. `dtype` is dynamic8 or unsigned_dynamic8.
std::span<const float, 256> levels_of(DType dtype);
uint8_t code_of_zero(DType dtype);

// What is not finite becomes 0.
Dynamic8Block encode_block(std::span<const float, kDynamic8Elements> values, DType dtype);

}  // namespace strata
