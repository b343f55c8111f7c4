#pragma once

// The activation functions. On a GPU at its power limit their instructions cost time even where they hide
// behind a product, so each function is a type, with no arithmetic for the other.

#include <cuda_runtime.h>

#include "core/ops.h"

namespace strata::cuda {

constexpr float kLog2E = 1.44269504F;

// The instructions of these two are those of __expf and __fdividef, less their care for subnormal numbers.
__device__ __forceinline__ float power_of_two(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#else
  return exp2f(x);
#endif
}

__device__ __forceinline__ float sigmoid(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + power_of_two(x * -kLog2E)));
  return result;
#else
  return __fdividef(1, 1 + __expf(-x));
#endif
}

// Its absolute error is a few roundings. The GPU's own tanh.approx keeps only 11 bits.
__device__ __forceinline__ float quick_tanh(float x) {
  return 2 * sigmoid(2 * x) - 1;
}

struct Silu {
  __device__ static float value(float x) { return x * sigmoid(x); }
  __device__ static float slope(float x) {
    const float s = sigmoid(x);
    return s + x * s * (1 - s);
  }
};

// Written with a sigmoid, since (1 + tanh u) / 2 = sigmoid(2 u).
struct GeluTanh {
  static constexpr float kLinear = static_cast<float>(2 * 0.7978845608028654);  // 2 sqrt(2 / pi)
  static constexpr float kCubic = static_cast<float>(2 * 0.7978845608028654 * 0.044715);

  __device__ static float gate(float x) { return sigmoid(x * (kLinear + kCubic * x * x)); }
  __device__ static float value(float x) { return x * gate(x); }
  __device__ static float slope(float x) {
    const float s = gate(x);
    return s + x * s * (1 - s) * (kLinear + 3 * kCubic * x * x);
  }
};

struct Sigmoid {
  __device__ static float value(float x) { return sigmoid(x); }
  __device__ static float slope(float x) {
    const float s = sigmoid(x);
    return s * (1 - s);
  }
};

struct Identity {
  __device__ static float value(float x) { return x; }
  __device__ static float slope(float /*x*/) { return 1; }
};

// These two are for the activations of an MLP.
template <typename Action>
void with_curve(ops::ActivationKind kind, const Action& action) {
  return kind == ops::ActivationKind::silu ? action(Silu{}) : action(GeluTanh{});
}

template <typename Action>
void for_each_curve(const Action& action) {
  action(Silu{});
  action(GeluTanh{});
}

}  // namespace strata::cuda
