#pragma once

// Products of bf16 matrices in shared memory and in a warp's registers, with sums in fp32.

#include "core/cuda/geometry.h"
#include "core/cuda/pack.cuh"
#include "core/cuda/tensor_cores.cuh"
#include "core/cuda/view.h"

namespace strata::cuda {

constexpr int kBf16Pack = 8;       // elements in 16 bytes
constexpr int kPanelColumns = 64;  // a row of a panel fills all banks of shared memory once
constexpr int kPanelPacks = kPanelColumns / kBf16Pack;

__device__ __forceinline__ int lane_index() {
  return static_cast<int>(threadIdx.x % kWarpSize);
}

// Each row has its packs in another order, so that eight rows of one column lie in different banks.
template <int kRows>
struct alignas(128) Panel {
  Pack<Bf16, kBf16Pack> packs[kRows][kPanelPacks];

  // Of row first_row + row, where first_row is a multiple of 8.
  __device__ __forceinline__ auto* at(int first_row, int row, int pack) {
    return &packs[first_row + row][pack ^ (row % kPanelPacks)];
  }
};

// A matrix in shared memory.
template <int kRows, int kColumns>
struct SharedTile {
  static constexpr int kPanels = kColumns / kPanelColumns;

  Panel<kRows> panels[kPanels];

  // All kThreads threads start copying from `x`, whose rows are aligned to packs. What lies past its last
  // row, or past `columns`, becomes zeros.
  template <int kThreads>
  __device__ __forceinline__ void start_load(const View<const Bf16>& x, int first_row, int first_column,
                                             int columns) {
    constexpr int rows_at_once = kThreads / kPanelPacks;
    const auto row = static_cast<int>(threadIdx.x / kPanelPacks);
    const auto pack = static_cast<int>(threadIdx.x % kPanelPacks);
    if (kRows < rows_at_once && row >= kRows) return;
    const Bf16* from = x.row(first_row + row) + first_column + pack * kBf16Pack;
    const int rows_left = static_cast<int>(x.rows) - first_row - row;
    const int columns_left = columns - pack * kBf16Pack;
#pragma unroll
    for (int top = 0; top < kRows; top += rows_at_once, from += rows_at_once * x.stride) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        start_copy(panels[panel].at(top, row, pack), from + panel * kPanelColumns,
                   top < rows_left && panel * kPanelColumns < columns_left);
      }
    }
  }
};

// A matrix in a warp's registers. A lane has every eighth row, and two neighbours of every eight columns, so
// four neighbouring lanes share a row.
template <int kRows, int kColumns>
struct Fragment {
  static constexpr int kOwnRows = kRows / 8, kOwnColumns = kColumns / 4;

  float own[kOwnRows][kOwnColumns] = {};

  // Where own[i][j] lies in the matrix.
  __device__ __forceinline__ static int row(int i) { return 8 * i + lane_index() / 4; }
  __device__ __forceinline__ static int column(int j) { return j / 2 * 8 + j % 2 + lane_index() % 4 * 2; }

  // Calls action(own[i][j], i, j).
  template <typename Action>
  __device__ __forceinline__ void for_each(const Action& action) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
#pragma unroll
      for (int j = 0; j < kOwnColumns; ++j) action(own[i][j], i, j);
    }
  }

  // Calls action(two neighbours, their row, the first one's column).
  template <typename Action>
  __device__ __forceinline__ void for_each_pair(const Action& action) {
    for_each([&](float value, int i, int j) {
      if (j % 2 == 0) action(Floats<2>{{value, own[i][j + 1]}}, row(i), column(j));
    });
  }

  // Writes the first `columns` columns, a multiple of 8, and no row that `y` lacks.
  __device__ __forceinline__ void store(const View<float>& y, int first_row, int first_column,
                                        int columns) const {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      if (first_row + row(i) >= y.rows) continue;
      float* to = y.row(first_row + row(i)) + first_column;
#pragma unroll
      for (int j = 0; j < kOwnColumns; j += 2) {
        if (4 * j < columns) cuda::store(to + column(j), Floats<2>{{own[i][j], own[i][j + 1]}});
      }
    }
  }

  // Neighbouring lanes swap a pair, so that four lanes fill a whole sector of 32 bytes.
  __device__ __forceinline__ void store(const View<Bf16>& y, int first_row, int first_column,
                                        int columns) const {
    const bool odd = lane_index() % 2 == 1;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      Bf16* to = y.row(first_row + row(i)) + first_column;
      const int end = first_row + row(i) < y.rows ? columns : 0;
#pragma unroll
      for (int j = 0; j < kOwnColumns; j += 4) {
        const auto [left, right] =
            pack_as<Bf16>(Floats<4>{{own[i][j], own[i][j + 1], own[i][j + 2], own[i][j + 3]}}).words;
        const uint32_t other = __shfl_xor_sync(0xffffffffU, odd ? left : right, 1);
        const int at = column(j) + (odd ? 6 : 0);
        if (at < end) store_pack(to + at, Pack<Bf16, 4>{{odd ? other : left, odd ? right : other}});
      }
    }
  }
};

// A Fragment in bf16, to be the left factor of a product.
template <int kRows, int kColumns>
struct RoundedFragment {
  uint32_t pairs[kRows / 8][kColumns / 8];

  RoundedFragment() = default;
  __device__ __forceinline__ explicit RoundedFragment(Fragment<kRows, kColumns>& x) {
    x.for_each([&](float value, int i, int j) {
      if (j % 2 == 0) pairs[i][j / 2] = pack_as<Bf16>(Floats<2>{{value, x.own[i][j + 1]}}).words[0];
    });
  }
};

// Products that each warp takes by itself. hopper::WarpgroupProducts has the same members.
struct WarpProducts {
  static constexpr bool kWarpsWorkAlone = true;

  // Each thread calls this between its copies to a tile and the barrier.
  __device__ static void publish_tiles() {}

  // c += a[first_row : first_row + kRows] b^T
  template <int kRows, int kColumns, int kTileRows, int kDepth>
  __device__ __forceinline__ static void add_with_transpose(Fragment<kRows, kColumns>& c,
                                                            SharedTile<kTileRows, kDepth>& a, int first_row,
                                                            SharedTile<kColumns, kDepth>& b) {
    const int lane = lane_index();
#pragma unroll
    for (int pack = 0; pack < kDepth / kBf16Pack; pack += 2) {
      const int panel = pack / kPanelPacks, in_panel = pack % kPanelPacks;
      uint32_t left[kRows / 16][4];
#pragma unroll
      for (int i = 0; i < kRows / 16; ++i)
        load_matrices<false>(left[i],
                             a.panels[panel].at(first_row + 16 * i, lane % 16, in_panel + lane / 16));
#pragma unroll
      for (int j = 0; j < kColumns / 16; ++j) {
        uint32_t right[4];
        load_matrices<false>(right,
                             b.panels[panel].at(16 * j + lane / 16 * 8, lane % 8, in_panel + lane / 8 % 2));
#pragma unroll
        for (int i = 0; i < kRows / 16; ++i) {
          multiply_add(&c.own[2 * i][4 * j], &c.own[2 * i + 1][4 * j], left[i], right[0], right[1]);
          multiply_add(&c.own[2 * i][4 * j + 2], &c.own[2 * i + 1][4 * j + 2], left[i], right[2], right[3]);
        }
      }
    }
  }

  // c += a b[:, first_column : first_column + kColumns], which are whole panels.
  template <int kRows, int kColumns, int kDepth, int kTileColumns>
  __device__ __forceinline__ static void add(Fragment<kRows, kColumns>& c,
                                             const RoundedFragment<kRows, kDepth>& a,
                                             SharedTile<kDepth, kTileColumns>& b, int first_column) {
    const int lane = lane_index();
    Panel<kDepth>* panels = &b.panels[first_column / kPanelColumns];
#pragma unroll
    for (int k = 0; k < kDepth / 8; k += 2) {
#pragma unroll
      for (int pack = 0; pack < kColumns / kBf16Pack; pack += 2) {
        uint32_t right[4];
        load_matrices<true>(right,
                            panels[pack / kPanelPacks].at(8 * k, lane % 16, pack % kPanelPacks + lane / 16));
#pragma unroll
        for (int i = 0; i < kRows / 8; i += 2) {
          const uint32_t left[4] = {a.pairs[i][k], a.pairs[i + 1][k], a.pairs[i][k + 1],
                                    a.pairs[i + 1][k + 1]};
          multiply_add(&c.own[i][2 * pack], &c.own[i + 1][2 * pack], left, right[0], right[1]);
          multiply_add(&c.own[i][2 * pack + 2], &c.own[i + 1][2 * pack + 2], left, right[2], right[3]);
        }
      }
    }
  }
};

// 16 x 16 elements of a row-major matrix in shared memory, whose rows start on 16-byte boundaries.
struct Square {
  const Bf16* start;
  int stride;

  __device__ const Bf16* at(int row, int column) const { return start + row * stride + column; }
};

// c += a b if kDepthInRows, and else a b^T.
template <bool kDepthInRows>
__device__ __forceinline__ void add_product(Fragment<16, 16>& c, const Square& a, const Square& b) {
  const int lane = lane_index();
  uint32_t left[4], right[4];
  load_matrices<false>(left, a.at(lane % 16, lane / 16 * 8));
  load_matrices<kDepthInRows>(right, kDepthInRows ? b.at(lane % 16, lane / 16 * 8)
                                                  : b.at(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8));
  multiply_add(&c.own[0][0], &c.own[1][0], left, right[0], right[1]);
  multiply_add(&c.own[0][2], &c.own[1][2], left, right[2], right[3]);
}

}  // namespace strata::cuda
