#pragma once

// A product's quantized weight is expanded into scratch, and the plain product then reads it there.

#include <cstdint>

#include "core/cuda/context.h"
#include "core/ops.h"

namespace strata::cuda {

// What the expanded weight takes of the scratch, from its start. 0 for an op without a quantized weight.
int64_t dequantized_bytes(const Op& op);

// Queues the expansion, and returns the op with a plain weight. Experts without rows are left out.
Op dequantize(const Op& op, const LaunchContext& context);

void preload_dequantize();

}  // namespace strata::cuda
