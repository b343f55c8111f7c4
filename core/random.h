#pragma once

// Counter-based random numbers: each is a function of a key and an index, so no order of drawing matters.

#include <cstdint>
#include <string_view>

namespace strata {

// SplitMix64's finaliser: a bijection in which each input bit affects every output bit.
constexpr uint64_t mix_bits(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

constexpr uint64_t random_bits(uint64_t key, uint64_t index) {
  return mix_bits(mix_bits(key) + (index + 1) * 0x9e3779b97f4a7c15ULL);
}

// A key for the use of `seed` that `name` stands for.
constexpr uint64_t random_key(uint64_t seed, std::string_view name) {
  for (const char letter : name) seed = random_bits(seed, static_cast<unsigned char>(letter));
  return seed;
}

// In [0, 1).
constexpr double random_uniform(uint64_t key, uint64_t index) {
  return static_cast<double>(random_bits(key, index) >> 11) * 0x1p-53;
}

}  // namespace strata
