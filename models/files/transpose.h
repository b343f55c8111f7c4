#pragma once

#include <algorithm>
#include <cstdint>

namespace strata::models {

// from: [rows, columns], to: [columns, rows], each with its own row stride. A tile touches 16 cache lines
// on either side.
inline void transpose(const float* from, int64_t from_stride, int64_t rows, int64_t columns, float* to,
                      int64_t to_stride) {
  constexpr int64_t kTile = 16;
  for (int64_t left = 0; left < columns; left += kTile) {
    const int64_t right = std::min(left + kTile, columns);
    for (int64_t top = 0; top < rows; top += kTile) {
      const int64_t bottom = std::min(top + kTile, rows);
      for (int64_t column = left; column < right; ++column) {
        for (int64_t row = top; row < bottom; ++row) {
          to[column * to_stride + row] = from[row * from_stride + column];
        }
      }
    }
  }
}

}  // namespace strata::models
