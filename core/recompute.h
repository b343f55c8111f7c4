#pragma once

#include <cstdint>

namespace strata {

// What a unit computes again before its backward pass, instead of keeping it.
enum class Recompute : uint8_t {
  none,
  selective,  // attention's core and the cheap elementwise results
  full,       // everything but the unit's input
};

}  // namespace strata
