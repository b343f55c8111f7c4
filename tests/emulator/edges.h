#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

namespace strata::emulator {

// The first and last `edge` of the numbers below `count`, or all of them if `edge` is 0.
inline std::vector<int64_t> indices_at_edges(int64_t count, int64_t edge) {
  std::vector<int64_t> indices(edge > 0 ? std::min(count, 2 * edge) : count);
  const auto middle = indices.begin() + std::ssize(indices) / 2;
  std::iota(indices.begin(), middle, int64_t{0});
  std::iota(middle, indices.end(), count - (indices.end() - middle));
  return indices;
}

}  // namespace strata::emulator
