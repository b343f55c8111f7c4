#pragma once

// How ops::AdamW stores bf16. A value goes to one of its two bf16 neighbours, to the nearer more often, so
// that it is right on average and small updates add up instead of vanishing.
//
// For the element at `index` of a slab, with seeds = rounding_seeds(key, index):
//   master: round_stochastically(w, rounding_bits(seeds.master, index) >> 16)
//   m:      round_stochastically(m, rounding_bits(seeds.moments, index) & 0xffff)
//   v:      round_stochastically(v, rounding_bits(seeds.moments, index) >> 16)

#include <cstdint>

#include "core/random.h"

namespace strata {

// Elements share their seeds in runs of this length, so the work for each one is all in 32 bits.
constexpr int64_t kRoundingRun = int64_t{1} << 32;

struct RoundingSeeds {
  uint32_t master = 0;
  uint32_t moments = 0;
};

constexpr RoundingSeeds rounding_seeds(uint64_t key, int64_t index) {
  const uint64_t bits = random_bits(key, index / kRoundingRun);
  return {static_cast<uint32_t>(bits), static_cast<uint32_t>(bits >> 32)};
}

// How many elements from `index` on have its seeds.
constexpr int64_t rest_of_rounding_run(int64_t index) {
  return kRoundingRun - index % kRoundingRun;
}

// Not an array, which a CUDA kernel could not read.
constexpr uint32_t kFirstRoundingFactor = 0x85ebca6bU, kSecondRoundingFactor = 0xc2b2ae35U;

// MurmurHash3's finaliser, of the index's low half. It is a bijection, so a uniform seed gives uniform bits.
constexpr uint32_t rounding_bits(uint32_t seed, uint32_t index) {
  uint32_t x = seed ^ index;
  x = (x ^ (x >> 16)) * kFirstRoundingFactor;
  x = (x ^ (x >> 13)) * kSecondRoundingFactor;
  return x ^ (x >> 16);
}

constexpr uint32_t kLargestBf16Bits = 0x7f7f0000U;  // as an fp32

// From the bits of an fp32 to those of a bf16, with `noise` below 2^16. What bf16 holds exactly is unchanged,
// a finite value stays finite, and every NaN becomes the same one.
constexpr uint32_t round_stochastically(uint32_t bits, uint32_t noise) {
  const uint32_t magnitude = bits & 0x7fffffffU;
  if (magnitude > 0x7f800000U) return 0x7fff;
  return (magnitude < kLargestBf16Bits ? bits + noise : bits) >> 16;
}

}  // namespace strata
