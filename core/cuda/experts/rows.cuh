#pragma once

// How kernels find the rows that they work on. The host does not know how many there are, so a grid is no
// larger than the GPU runs at once, and its blocks go from one piece of work to the next.

#include <algorithm>
#include <tuple>

#include "core/cuda/context.h"
#include "core/cuda/geometry.h"
#include "core/cuda/view.h"
#include "core/cuda/warp_products.cuh"
#include "core/expert_ops.h"

namespace strata::cuda::experts {

constexpr unsigned kAllLanes = 0xffffffffU;

// ops::ExpertRows. Here a row counts from the start of the window, as in a matrix of rows.
struct Rows {
  explicit Rows(const ops::ExpertRows& rows)
      : offsets(view_of<const int32_t>(rows.offsets)),
        routes(view_of<const int32_t>(rows.routes)),
        experts(static_cast<int>(rows.experts())),
        chosen(static_cast<int>(rows.chosen)),
        window_first(static_cast<int>(rows.window.first)),
        window_count(static_cast<int>(rows.window.count)) {}

  View<const int32_t> offsets, routes;
  int experts, chosen, window_first, window_count;

  auto views() { return std::tie(offsets, routes); }

  // An expert's first row, which is where the rows of the one before it end.
  __device__ int start(int expert) const {
    return min(max(offsets.data[expert] - window_first, 0), window_count);
  }
  __device__ int begin() const { return start(0); }
  __device__ int end() const { return start(experts); }

  __device__ int expert_of(int row) const {
    int low = 0;
    for (int high = experts; high - low > 1;) {
      const int middle = (low + high) / 2;
      (start(middle) <= row ? low : high) = middle;
    }
    return low;
  }

  __device__ int route(int row) const { return routes.data[window_first + row]; }
  __device__ int token(int row) const { return route(row) / chosen; }

  // The row's element of a [T, k] matrix.
  template <typename T>
  __device__ T& of_route(const View<T>& matrix, int row) const {
    const int number = route(row);
    return matrix.row(number / chosen)[number % chosen];
  }
};

// Whether each row of each tensor starts and ends on a 16-byte boundary.
template <typename... Tensors>
bool in_whole_packs(const Tensors&... tensors) {
  return rows_aligned(tensors...) && ((tensors.columns % pack_width(tensors.dtype) == 0) && ...);
}

// The sum of `value` over this lane and those before it. The whole warp calls it.
__device__ __forceinline__ int running_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

__device__ __forceinline__ int of_last_lane(int value) {
  return __shfl_sync(kAllLanes, value, kWarpSize - 1);
}

// For kernels that give each piece of work to a warp: a warp's first piece, and the step to its next.
constexpr int kBlockWarps = 8;

__device__ __forceinline__ int warp_in_grid() {
  return static_cast<int>(blockIdx.x * kBlockWarps + threadIdx.x / kWarpSize);
}

__device__ __forceinline__ int warps_in_grid() {
  return static_cast<int>(gridDim.x * kBlockWarps);
}

inline int64_t resident_warps(const Gpu& gpu) {
  return 64 * int64_t{gpu.multiprocessors};
}

inline Geometry warps_for(int64_t pieces, const Gpu& gpu) {
  return {grid_of(divide_up(std::clamp<int64_t>(pieces, 1, resident_warps(gpu)), kBlockWarps)),
          dim3(kBlockWarps * kWarpSize)};
}

}  // namespace strata::cuda::experts
