#pragma once

#include <cfloat>
#include <cmath>

#include "core/cuda/pack.cuh"

namespace strata::cuda {

// The sum of exp(logit - max) over some logits.
struct Normaliser {
  float max = -FLT_MAX;  // finite, so that a padding logit of -infinity adds 0
  float sum = 0;

  __device__ void raise_max(float new_max) {
    sum *= __expf(max - new_max);
    max = new_max;
  }

  __device__ void join(const Normaliser& other) {
    raise_max(fmaxf(max, other.max));
    sum += other.sum * __expf(other.max - max);
  }

  template <int N>
  __device__ void add(const Floats<N>& logits) {
    float new_max = max;
#pragma unroll
    for (int i = 0; i < N; ++i) new_max = fmaxf(new_max, logits[i]);
    raise_max(new_max);
#pragma unroll
    for (int i = 0; i < N; ++i) sum += __expf(logits[i] - max);
  }
};

}  // namespace strata::cuda
