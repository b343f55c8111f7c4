#pragma once

// The scalars of the gated delta rule, as core/ops.h defines them.

#include <cuda_runtime.h>

#include <cmath>

#include "core/cuda/view.h"

namespace strata::cuda::delta {

template <typename T>
__device__ __forceinline__ float element(const View<const T>& x, int64_t row, int64_t column) {
  return static_cast<float>(x.row(row)[column]);
}

__device__ inline float logistic(float x) {
  return 1 / (1 + expf(-x));
}

// The logarithm of what a token multiplies the state by.
__device__ inline float log_decay(float a_log, float biased_a) {
  return -expf(a_log) * (biased_a > 20 ? biased_a : log1pf(expf(biased_a)));
}

// What unit(x) multiplies x by.
__device__ inline float unit_scale(float sum_of_squares) {
  return 1 / sqrtf(sum_of_squares + 1e-6F);
}

}  // namespace strata::cuda::delta
