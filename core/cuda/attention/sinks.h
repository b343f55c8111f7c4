#pragma once

#include <cstdint>

#include "core/cuda/context.h"
#include "core/ops.h"

namespace strata::cuda {

// Writes op.dsinks, if it is there. The attentions leave that to this.
void launch_sinks_backward(const ops::AttentionBackward& op, const LaunchContext& context);
int64_t sinks_scratch_bytes(const ops::AttentionBackward& op);

void preload_sinks();

}  // namespace strata::cuda
