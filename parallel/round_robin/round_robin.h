#pragma once

// The round-robin scheduler, with its passes and its checks. rotation.h describes the order.

#include "parallel/scheduler.h"

namespace strata::inline parallel {

const Scheduler& round_robin_scheduler();

// Sends what one wave pass writes to the ranks of those that read it, at the time that it is ready.
Program add_wave_transfers(Program program, const RankPlan& rank_plan, const Schedule& schedule);

// Each wave pass sums its gradients by itself. Their owners add those sums up, in the order of the passes.
Program add_owned_gradients(Program program, const RankPlan& rank_plan, const Schedule& schedule);

// Shared weights are their owner's alone, except between a fence before their first use and one at the end.
Program add_fences(Program program, const RankPlan& rank_plan, const Schedule& schedule);

// Each use of a group by each micro-batch reaches the gradient of its owner exactly once.
void verify_owned_gradients(const Program& program, const RankPlan& rank_plan);

// Only their owner touches shared weights before their first fence, all only read them up to the second, and
// none touches them after it. verify_order keeps each use on its side of a fence, and verify_communication
// makes each fence a barrier over the same bytes, so no two ranks race, and each reads updated weights.
void verify_fences(const Program& program, const RankPlan& rank_plan);

}  // namespace strata::inline parallel
