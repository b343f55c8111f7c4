#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>

#include "core/random.h"

namespace strata {

// Where `index` goes in the shuffle of 0 ... count - 1 that `key` chooses. It needs no table: a Feistel
// network permutes the next power of four, and is applied again until the result is in range.
constexpr int64_t permute(int64_t index, int64_t count, uint64_t key) {
  constexpr int kRounds = 8;
  constexpr int kLeastHalfBits = 4;  // a narrower network favours some orders
  const int half_bits =
      std::max(kLeastHalfBits, static_cast<int>(std::bit_width(static_cast<uint64_t>(count)) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  auto value = static_cast<uint64_t>(index);
  do {
    uint64_t left = value >> half_bits, right = value & mask;
    for (int round = 0; round < kRounds; ++round) {
      left = std::exchange(right, left ^ (random_bits(key, right * kRounds + round) & mask));
    }
    value = left << half_bits | right;
  } while (value >= static_cast<uint64_t>(count));
  return static_cast<int64_t>(value);
}

}  // namespace strata
