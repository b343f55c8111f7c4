#pragma once

// Strips of 16 rows in a warp's registers, and their products with parts of tiles in shared memory.

#include "core/cuda/warp_products.cuh"

namespace strata::cuda::delta {

template <int kColumns>
using Strip = Fragment<16, kColumns>;

template <int kColumns>
using RoundedStrip = RoundedFragment<16, kColumns>;

// What was own[i][j] before rounding.
template <int kColumns>
__device__ __forceinline__ float value_of(const RoundedStrip<kColumns>& x, int i, int j) {
  return unpack(Pack<Bf16, 2>{{x.pairs[i][j / 2]}})[j % 2];
}

// scales: [kColumns], in shared memory.
template <int kColumns>
__device__ __forceinline__ void scale_columns(Strip<kColumns>& x, const float* scales) {
#pragma unroll
  for (int j = 0; j < x.kOwnColumns; j += 2) {
    const Floats<2> pair = load<2>(scales + x.column(j));
#pragma unroll
    for (int i = 0; i < 4; ++i) x.own[i / 2][j + i % 2] *= pair[i % 2];
  }
}

// A matrix in squares of 8 x 8, each in one piece. A warp writes strips to it in whole lines of the cache.
template <int kRows, int kColumns>
struct alignas(128) SquaresTile {
  uint32_t pairs[kRows / 8][kColumns / 8][kWarpSize];

  __device__ __forceinline__ void put(const RoundedStrip<kColumns>& x, int first_row) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns / 8; ++j) pairs[first_row / 8 + i][j][lane_index()] = x.pairs[i][j];
    }
  }
};

// This lane's row of one quarter of the 16 x 16 elements at (row, column).
template <int kRows, int kColumns>
__device__ __forceinline__ const void* row_in(SquaresTile<kRows, kColumns>& tile, unsigned row,
                                              unsigned column, unsigned down, unsigned across) {
  return &tile.pairs[row / 8][column / 8][0] +
         ((down * (kColumns / 8) + across) * kWarpSize + threadIdx.x % 8 * 4);
}

template <int kRows, int kColumns>
__device__ __forceinline__ const void* row_in(SharedTile<kRows, kColumns>& tile, unsigned row,
                                              unsigned column, unsigned down, unsigned across) {
  const unsigned own = threadIdx.x % 8, pack = column % kPanelColumns / kBf16Pack + across;
  return tile.panels[column / kPanelColumns].packs[row] + ((8 * down + own) * kPanelPacks + (pack ^ own));
}

// Those four quarters, each transposed or not: the left two first, or the upper two.
template <bool kTransposed, bool kLeftFirst, typename Tile>
__device__ __forceinline__ void load_quarters(uint32_t (&quarters)[4], Tile& tile, int row, int column) {
  const unsigned fast = threadIdx.x / 8 % 2, slow = threadIdx.x / 16 % 2;
  load_matrices<kTransposed>(quarters,
                             row_in(tile, row, column, kLeftFirst ? fast : slow, kLeftFirst ? slow : fast));
}

enum class As : uint8_t { is, transposed };

// The strip whose first element is the tile's at (row, column), both multiples of 16.
template <int kColumns, As kAs, typename Tile>
__device__ __forceinline__ RoundedStrip<kColumns> strip_of(Tile& tile, int row, int column) {
  constexpr bool transposed = kAs == As::transposed;
  RoundedStrip<kColumns> strip;
#pragma unroll
  for (int j = 0; j < kColumns; j += 16) {
    uint32_t quarters[4];
    load_quarters<transposed, !transposed>(quarters, tile, row + (transposed ? j : 0),
                                           column + (transposed ? 0 : j));
#pragma unroll
    for (int i = 0; i < 4; ++i) strip.pairs[i % 2][j / 8 + i / 2] = quarters[i];
  }
  return strip;
}

// Which elements of a square tile count. The diagonal belongs to the lower part.
enum class Part : uint8_t { whole, lower, upper };

template <Part kPart>
__device__ __forceinline__ bool is_in(int row, int column) {
  return kPart == Part::whole || (kPart == Part::lower) == (column <= row);
}

// c += a b, where b or its transpose is what starts at (row, column) of the tile.
template <As kAs, Part kPart = Part::whole, int kColumns, int kDepth, typename Tile>
__device__ __forceinline__ void multiply(Strip<kColumns>& c, const RoundedStrip<kDepth>& a, Tile& tile,
                                         int row = 0, int column = 0) {
  constexpr bool transposed = kAs == As::transposed;
  const auto counts = [](int k, int n) { return transposed ? is_in<kPart>(n, k) : is_in<kPart>(k, n); };
#pragma unroll
  for (int k = 0; k < kDepth; k += 16) {
    const uint32_t left[4] = {a.pairs[0][k / 8], a.pairs[1][k / 8], a.pairs[0][k / 8 + 1],
                              a.pairs[1][k / 8 + 1]};
#pragma unroll
    for (int n = 0; n < kColumns; n += 16) {
      if (k != n && !counts(k, n)) continue;
      uint32_t right[4];
      load_quarters<!transposed, !transposed>(right, tile, row + (transposed ? n : k),
                                              column + (transposed ? k : n));
      if (kPart != Part::whole && k == n) {
        const int own_k = c.column(0), own_n = c.row(0);
        const uint32_t mask =
            (counts(own_k, own_n) ? 0xffffU : 0) | (counts(own_k + 1, own_n) ? 0xffff0000U : 0);
        right[0] &= mask;
        right[3] &= mask;
        right[counts(8, 0) ? 2 : 1] = 0;
      }
      multiply_add(&c.own[0][n / 4], &c.own[1][n / 4], left, right[0], right[1]);
      multiply_add(&c.own[0][n / 4 + 2], &c.own[1][n / 4 + 2], left, right[2], right[3]);
    }
  }
}

// Transposes the 8 x 8 elements of which each lane has one pair.
__device__ __forceinline__ uint32_t transpose_in_warp(uint32_t pair) {
#ifdef __CUDA_ARCH__
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
#else
  const int lane = lane_index(), source = lane % 4 * 8 + lane / 8, shift = lane / 4 % 2 * 16;
  const uint32_t low = __shfl_sync(0xffffffffU, pair, source),
                 high = __shfl_sync(0xffffffffU, pair, source + 4);
  return (low >> shift & 0xffff) | (high >> shift) << 16;
#endif
}

// Writes the first `rows` rows of the transpose of x.
template <int kColumns>
__device__ __forceinline__ void store_transposed(const RoundedStrip<kColumns>& x, const View<Bf16>& y,
                                                 int first_row, int first_column, int rows) {
  const int row = Strip<kColumns>::row(0), rows_left = rows - row;
  Bf16* to = y.row(first_row + row) + first_column + Strip<kColumns>::column(0);
#pragma unroll
  for (int j = 0; j < kColumns; j += 8, to += 8 * y.stride) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Pack<Bf16, 2> pair{{transpose_in_warp(x.pairs[i][j / 8])}};
      if (j < rows_left) store_pack(to + 8 * i, pair);
    }
  }
}

}  // namespace strata::cuda::delta
