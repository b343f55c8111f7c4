#pragma once

// How work is dealt to blocks and threads.

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>
#include <limits>

#include "core/error.h"
#include "core/tensor.h"

namespace strata::cuda {

constexpr int kWarpSize = 32;
constexpr int kMaxBlockThreads = 1024;

// Kernels that give a row to one block count its columns in 32 bits. All other indices have 64.
constexpr int64_t kMaxRowColumns = int64_t{1} << 30;

struct Geometry {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;  // beside the static arrays; see `preload`
};

// Grids are one-dimensional, since the other two dimensions end at 65,535 blocks.
inline dim3 grid_of(int64_t blocks) {
  constexpr int64_t limit = std::numeric_limits<int32_t>::max();
  if (blocks > limit) throw Error("A kernel needs {} blocks, and CUDA allows {}.", blocks, limit);
  STRATA_CHECK(blocks > 0);
  return {static_cast<unsigned>(blocks)};
}

// The whole warps that cover `threads`, up to `limit`.
inline dim3 block_of(int64_t threads, int64_t limit) {
  return {static_cast<unsigned>(std::clamp<int64_t>(round_up(threads, kWarpSize), kWarpSize, limit))};
}

constexpr int kElementwiseThreads = 256;

// One thread for each pack of a matrix, row after row. `width` divides `columns`.
inline Geometry thread_per_pack(int64_t rows, int64_t columns, int width) {
  return {grid_of(divide_up(rows * (columns / width), kElementwiseThreads)), dim3(kElementwiseThreads)};
}

struct Position {
  int64_t row;
  int64_t column;
};

// Where a thread's pack starts under thread_per_pack. The last block's spare threads lie past the last row.
__host__ __device__ inline Position pack_position(unsigned block, unsigned thread, int64_t columns,
                                                  int width) {
  const uint64_t pack = uint64_t{block} * kElementwiseThreads + thread;
  const uint64_t packs_in_row = static_cast<uint64_t>(columns) / width;
  return {static_cast<int64_t>(pack / packs_in_row), static_cast<int64_t>(pack % packs_in_row) * width};
}

}  // namespace strata::cuda
