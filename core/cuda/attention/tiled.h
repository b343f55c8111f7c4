#pragma once

#include "core/cuda/context.h"
#include "core/ops.h"

namespace strata::cuda {

// Attention from cuBLAS products and a softmax kernel, one tile of queries at a time (see tiles.h). It takes
// every dtype, shape and alignment, which the fused attention does not, and is deterministic.
void launch_tiled(const ops::Attention& op, const LaunchContext& context);
void launch_tiled(const ops::AttentionBackward& op, const LaunchContext& context);

void preload_tiled();

}  // namespace strata::cuda
