#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>

#include "core/random.h"

namespace strata::data {

enum class Permuting : uint8_t {
  forward,  // where `index` goes
  inverse,  // what goes to `index`
};

// The shuffle of 0 ... count - 1 that `key` chooses. It needs no table: a Feistel network permutes the next
// power of four, and is applied again until the result is in range.
constexpr int64_t permute(int64_t index, int64_t count, uint64_t key,
                          Permuting direction = Permuting::forward) {
  constexpr int kRounds = 8;
  constexpr int kLeastHalfBits = 4;  // a narrower network favours some orders
  const int half_bits =
      std::max(kLeastHalfBits, static_cast<int>(std::bit_width(static_cast<uint64_t>(count)) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  const auto mix = [&](uint64_t half, int round) { return random_bits(key, half * kRounds + round) & mask; };
  auto value = static_cast<uint64_t>(index);
  do {
    uint64_t left = value >> half_bits, right = value & mask;
    for (int round = 0; round < kRounds; ++round) {
      if (direction == Permuting::forward) {
        left = std::exchange(right, left ^ mix(right, round));
      } else {
        right = std::exchange(left, right ^ mix(left, kRounds - 1 - round));
      }
    }
    value = left << half_bits | right;
  } while (value >= static_cast<uint64_t>(count));
  return static_cast<int64_t>(value);
}

}  // namespace strata::data
