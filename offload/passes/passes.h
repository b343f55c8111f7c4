#pragma once

// Offloading is these three passes. They run after those of parallel/passes have written a program as if
// everything were on the device, which is why it combines with every layout.

#include "parallel/program.h"

namespace strata::offload {

// So far every action binds its buffers as if they were where it runs. This gives it a passing copy of any
// that is not, with loads before and stores after. Actions on the host bind at most a chunk.
Program add_device_residency(Program program, const RankPlan& rank_plan);

// Likewise between the host and the NVMe tier, with reads and writes.
Program add_host_residency(Program program);

// Reads the first of the next update's optimizer state during this step's backward pass.
Program add_prefetch(Program program, const RankPlan& rank_plan);

}  // namespace strata::offload
