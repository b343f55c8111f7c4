#pragma once

// As reference.h, for the ops that carry something from token to token. `lengths` are those of the documents.

#include <cstdint>
#include <vector>

#include "core/conformance/matrix.h"
#include "core/ops.h"

namespace strata::conformance::reference {

struct ConvolutionInputs {
  Matrix x, weight, bias, history, dy;
  bool silu = false;
};
struct ConvolutionResults {
  Expected y, dx, dweight, dbias;
};
ConvolutionResults convolution(const std::vector<int32_t>& lengths, const ConvolutionInputs& in);

struct GatedDeltaInputs {
  Matrix q, k, v, a, b, a_log, dt_bias, state, dy;
};
struct GatedDeltaResults {
  Expected y, state, dq, dk, dv, da, db, da_log, ddt_bias;
};
GatedDeltaResults gated_delta(const ops::DeltaShape& shape, DType dtype, const std::vector<int32_t>& lengths,
                              const GatedDeltaInputs& in);

}  // namespace strata::conformance::reference
