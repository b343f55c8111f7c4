#include "core/dynamic8.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace strata {
namespace {

template <bool Signed>
constexpr std::array<float, 256> list_levels() {
  std::array<float, 256> levels = {};
  for (int code = 0; code < 256; ++code) levels[code] = kDynamicMap<Signed>.level(code);
  return levels;
}

}  // namespace

std::span<const float, 256> levels_of(DType dtype) {
  static constexpr std::array kSigned = list_levels<true>(), kUnsigned = list_levels<false>();
  return dtype == DType::dynamic8 ? kSigned : kUnsigned;
}

uint8_t code_of_zero(DType dtype) {
  return dtype == DType::dynamic8 ? DynamicMap<true>::kZero : DynamicMap<false>::kZero;
}

Dynamic8Block encode_block(std::span<const float, kDynamic8Elements> values, DType dtype) {
  const auto finite = [](float value) { return std::isfinite(value) ? value : 0; };
  Dynamic8Block block = {};
  for (const float value : values) block.scale = std::max(block.scale, std::abs(finite(value)));
  const float inverse = inverse_of_scale(block.scale);
  std::ranges::transform(values, block.codes, [&](float value) {
    return dtype == DType::dynamic8 ? kDynamicMap<true>.code(finite(value), inverse)
                                    : kDynamicMap<false>.code(finite(value), inverse);
  });
  return block;
}

}  // namespace strata
