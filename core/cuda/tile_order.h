#pragma once

#include <cuda_runtime_api.h>

namespace strata::cuda {

// Numbers the tiles of a product down the columns of one band of rows after another, so that those in work at
// one time find their operands in the L2 cache.
struct TileOrder {
  struct Place {
    int row;
    int column;
  };

  int rows;
  int columns;
  int band_rows;

  __host__ __device__ int count() const { return rows * columns; }

  __host__ __device__ Place place(int tile) const {
    const int first_row = tile / (band_rows * columns) * band_rows;
    const int height = rows - first_row < band_rows ? rows - first_row : band_rows;
    const int in_band = tile - first_row * columns;
    return {first_row + in_band % height, in_band / height};
  }
};

}  // namespace strata::cuda
