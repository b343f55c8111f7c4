#pragma once

// A product and its gated activation in one kernel, for compute capability 9.0. The activation's traffic then
// hides behind the product's arithmetic.

#include "core/cuda/context.h"
#include "core/ops.h"

namespace strata::cuda::hopper {

#ifndef STRATA_WITH_HOPPER  // as in the emulator, which has no clusters

inline bool launch_gated_product(const Op& /*product*/, const ops::LoraExpand& /*adapters*/,
                                 const Op& /*activation*/, const LaunchContext& /*context*/) {
  return false;
}
inline void preload_gated_product(const Gpu& /*gpu*/) {}

#else

// As Stream::launch_adapted_pair, or launch_pair if `adapters` has no matrices. False, with nothing queued,
// for other GPUs, ops and operands.
bool launch_gated_product(const Op& product, const ops::LoraExpand& adapters, const Op& activation,
                          const LaunchContext& context);
void preload_gated_product(const Gpu& gpu);

#endif

}  // namespace strata::cuda::hopper
