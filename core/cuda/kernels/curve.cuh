#pragma once

#include <cuda_runtime.h>

#include "core/ops.h"

namespace strata::cuda {

// Both activations are x * sigmoid(x * (linear + cubic * x^2)), since (1 + tanh u) / 2 = sigmoid(2 u).
struct Curve {
  float linear;
  float cubic;

  __device__ float sigmoid(float x) const { return __fdividef(1, 1 + __expf(-x * (linear + cubic * x * x))); }
  __device__ float value(float x) const { return x * sigmoid(x); }
  __device__ float slope(float x) const {
    const float s = sigmoid(x);
    return s + x * s * (1 - s) * (linear + 3 * cubic * x * x);
  }
};

inline Curve curve_of(ops::ActivationKind kind) {
  constexpr double scale = 2 * 0.7978845608028654;  // 2 sqrt(2 / pi)
  if (kind == ops::ActivationKind::silu) return {1, 0};
  return {static_cast<float>(scale), static_cast<float>(scale * 0.044715)};
}

}  // namespace strata::cuda
