#pragma once

namespace strata::cpu {

// SiLU and GELU are x * sigmoid(z): z = x for SiLU, and for GELU twice the argument of its tanh.
constexpr float kGeluLinear = 1.5957691216057308F;  // 2 sqrt(2 / pi)
constexpr float kGeluCubic = kGeluLinear * 0.044715F;

}  // namespace strata::cpu
