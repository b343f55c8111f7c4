#pragma once

// For the kernels that do the work of an ops::RowMaxima.

#include "core/cuda/pack.cuh"

namespace strata::cuda {

// The largest of `most` and the pack's finite magnitudes.
template <typename T, int N>
__device__ __forceinline__ float finite_maximum(float most, const Pack<T, N>& pack) {
  const Floats<N> values = unpack(pack);
#pragma unroll
  for (int i = 0; i < N; ++i) most = fmaxf(most, fabsf(values[i]) < INFINITY ? fabsf(values[i]) : 0.0F);
  return most;
}

inline bool same_matrix(const ConstTensor& a, const ConstTensor& b) {
  return a.data == b.data && a.rows == b.rows && a.columns == b.columns && a.stride == b.stride;
}

}  // namespace strata::cuda
