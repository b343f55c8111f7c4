#pragma once

// Reductions in a fixed order. Every thread of the block calls them, and each gets the result. A block's size
// is a multiple of 32.

#include <cuda_runtime.h>

#include <cmath>

#include "core/cuda/geometry.h"

namespace strata::cuda {

struct Add {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Over each run of `lanes` threads, a power of two up to 32. Only the whole warp has to call it.
template <typename T, typename Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine, unsigned lanes = kWarpSize) {
#pragma unroll
  for (unsigned distance = kWarpSize / 2; distance > 0; distance /= 2) {
    if (distance < lanes) value = combine(value, __shfl_xor_sync(0xffffffffU, value, distance));
  }
  return value;
}

// Reduces M values at once over the threads that share threadIdx.y. blockDim.x is a power of two below 32, or
// a multiple of 32.
template <typename T, int M, typename Combine>
__device__ __forceinline__ void block_reduce_each(T (&values)[M], Combine combine) {
  __shared__ T by_warp[kMaxBlockThreads / kWarpSize][M];
#pragma unroll
  for (int i = 0; i < M; ++i) values[i] = warp_reduce(values[i], combine, blockDim.x);
  if (blockDim.x <= kWarpSize) return;

  const unsigned warps = blockDim.x / kWarpSize;
  const unsigned first = threadIdx.y * warps;
  if (threadIdx.x % kWarpSize == 0) {
#pragma unroll
    for (int i = 0; i < M; ++i) by_warp[first + threadIdx.x / kWarpSize][i] = values[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < M; ++i) values[i] = by_warp[first][i];
#pragma unroll 1
  for (unsigned warp = 1; warp < warps; ++warp) {
#pragma unroll
    for (int i = 0; i < M; ++i) values[i] = combine(values[i], by_warp[first + warp][i]);
  }
  __syncthreads();  // the next call overwrites by_warp
}

template <typename T, typename Combine>
__device__ __forceinline__ T block_reduce(T value, Combine combine) {
  T values[1] = {value};
  block_reduce_each(values, combine);
  return values[0];
}

}  // namespace strata::cuda
