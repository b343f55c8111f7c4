#pragma once

// Strata's fused attention, on the tensor cores of sm_80 and later. It stores no scores and is deterministic.

#include <cstdint>
#include <string>

#include "core/cuda/context.h"
#include "core/ops.h"

namespace strata::cuda::fused {

// Why it cannot take this shape; empty if it can. Each operand's rows must also start at multiples of 16
// bytes.
std::string refusal(const ops::AttentionShape& shape, DType dtype);

void run(const ops::Attention& op, const LaunchContext& context);
void run(const ops::AttentionBackward& op, const LaunchContext& context);

inline int64_t scratch_bytes(const ops::Attention& /*op*/, const Gpu& /*gpu*/) {
  return 0;
}
int64_t scratch_bytes(const ops::AttentionBackward& op, const Gpu& gpu);

void preload_kernels(const Gpu& gpu);

}  // namespace strata::cuda::fused
