#pragma once

#include <cuda_runtime.h>

#include "core/ops.h"

namespace strata::cuda {

// The _rn intrinsics are never fused, which keeps the bits equal to every other back end's.
__device__ __forceinline__ void adamw_step(const ops::AdamWCoefficients& c, float gradient, bool decayed,
                                           float& w, float& m, float& v) {
  const float g = __fmul_rn(gradient, c.gradient_scale);
  m = __fadd_rn(m, __fmul_rn(__fsub_rn(g, m), c.one_minus_beta1));
  v = __fadd_rn(__fmul_rn(v, c.beta2), __fmul_rn(__fmul_rn(g, g), c.one_minus_beta2));
  if (decayed) w = __fmul_rn(w, c.decay);
  const float denominator = __fadd_rn(__fmul_rn(__fsqrt_rn(v), c.inverse_sqrt_correction2), c.epsilon);
  w = __fsub_rn(w, __fmul_rn(c.step_size, __fdiv_rn(m, denominator)));
}

}  // namespace strata::cuda
