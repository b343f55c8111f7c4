#pragma once

// The operands of the grouped products, and how their results are cut into numbered tiles.

#include <tuple>

#include "core/cuda/experts/rows.cuh"
#include "core/cuda/tile_order.h"

namespace strata::cuda::experts {

constexpr int kBandRows = 16;  // tiles; see TileOrder

// Where a tile lies in a result.
struct Place {
  int expert = -1;  // -1: there is no such tile
  int row = 0, column = 0;
  int row_end = 0;                     // of the expert's part of the result
  int depth_begin = 0, depth_end = 0;  // what each element sums over

  __device__ bool exists() const { return expert >= 0; }
};

__host__ __device__ constexpr int tiles_in(int length, int side) {
  return (length + side - 1) / side;
}

// ops::GroupedLinear. The result is y.
template <typename T>
struct GroupedProduct {
  explicit GroupedProduct(const ops::GroupedLinear& op)
      : rows(op.rows),
        x(view_of<const T>(op.x)),
        weight(view_of<const T>(op.weight)),
        bias(view_of<const T>(op.bias)),
        y(view_of<T>(op.y)),
        columns(static_cast<int>(op.y.columns)),
        depth(static_cast<int>(op.x.columns)),
        scale(op.scale),
        gathers(op.gathers),
        accumulate(op.accumulate) {}

  Rows rows;
  View<const T> x, weight, bias;
  View<T> y;
  int columns, depth;
  float scale;
  bool gathers, accumulate;

  auto views() { return std::tie(rows, x, weight, bias, y); }

  __device__ int row_of_x(int row) const { return gathers ? rows.token(row) : row; }
  __device__ const T* weight_of(int expert) const { return weight.data + int64_t{expert} * columns * depth; }

  int64_t most_tiles(int tile_rows, int tile_columns) const {
    return (y.rows / tile_rows + rows.experts) * tiles_in(columns, tile_columns);
  }

  // A kernel starts with this. False if there is nothing to do.
  __device__ bool find_work() const { return rows.begin() < rows.end(); }

  // No tile spans two experts. The whole warp calls this, and counts the tiles of 32 experts at once.
  template <int kRows, int kColumns>
  __device__ __forceinline__ Place find(int tile) const {
    const int across = tiles_in(columns, kColumns);
    for (int first = 0; first < rows.experts; first += kWarpSize) {
      const int own = first + lane_index();
      const int own_tiles =
          own < rows.experts ? tiles_in(rows.start(own + 1) - rows.start(own), kRows) * across : 0;
      const int tiles_so_far = running_sum(own_tiles);
      const int passed = __popc(__ballot_sync(kAllLanes, tiles_so_far <= tile));
      if (passed == kWarpSize) {
        tile -= of_last_lane(tiles_so_far);
        continue;
      }
      const int expert = first + passed, begin = rows.start(expert), end = rows.start(expert + 1);
      const TileOrder::Place place = TileOrder{tiles_in(end - begin, kRows), across, kBandRows}.place(
          tile - __shfl_sync(kAllLanes, tiles_so_far - own_tiles, passed));
      return {expert, begin + place.row * kRows, place.column * kColumns, end, 0, depth};
    }
    return {};
  }
};

// ops::GroupedLinearBackwardWeights without its bias. The result is an expert's dweight.
template <typename T>
struct GroupedGradient {
  explicit GroupedGradient(const ops::GroupedLinearBackwardWeights& op)
      : rows(op.rows),
        dy(view_of<const T>(op.dy)),
        x(view_of<const T>(op.x)),
        dweight(view_of<float>(op.dweight)),
        outputs(static_cast<int>(op.dy.columns)),
        columns(static_cast<int>(op.x.columns)),
        gathers_dy(op.gathers_dy),
        gathers_x(op.gathers_x),
        accumulate(op.accumulate) {}

  Rows rows;
  View<const T> dy, x;
  View<float> dweight;
  int outputs, columns;
  bool gathers_dy, gathers_x, accumulate;
  int first_expert = 0, last_expert = rows.experts - 1;  // that have tiles

  auto views() { return std::tie(rows, dy, x, dweight); }

  __device__ float* result_row(int expert, int output) const {
    return dweight.data + (int64_t{expert} * outputs + output) * columns;
  }

  int64_t most_tiles(int tile_rows, int tile_columns) const {
    return int64_t{rows.experts} * tiles_in(outputs, tile_rows) * tiles_in(columns, tile_columns);
  }

  // A window may hold the rows of a few experts only. With `accumulate`, those before and after get no tiles.
  __device__ bool find_work() {
    if (!accumulate) return true;
    if (rows.begin() == rows.end()) return false;
    first_expert = rows.expert_of(rows.begin());
    last_expert = rows.expert_of(rows.end() - 1);
    return true;
  }

  __device__ bool leaves_alone(const Place& place) const {
    return accumulate && place.depth_begin == place.depth_end;
  }

  template <int kRows, int kColumns>
  __device__ __forceinline__ Place find(int tile) const {
    const TileOrder order{tiles_in(outputs, kRows), tiles_in(columns, kColumns), kBandRows};
    const int expert = first_expert + tile / order.count();
    if (expert > last_expert) return {};
    const TileOrder::Place place = order.place(tile % order.count());
    return {expert,  place.row * kRows,  place.column * kColumns,
            outputs, rows.start(expert), rows.start(expert + 1)};
  }
};

inline dim3 grid_for(int64_t most_tiles, int64_t resident_blocks) {
  STRATA_CHECK(most_tiles <= kMaxRowColumns);
  return grid_of(std::clamp<int64_t>(most_tiles, 1, resident_blocks));
}

}  // namespace strata::cuda::experts
