#pragma once

// What the round-robin schedule needs of a job.

#include "core/reporter.h"
#include "job/job.h"
#include "parallel/plan.h"

namespace strata::planner {

// A stage for each rank, and the model as one segment until plan_rotation cuts it. A key that asks for
// something else is an InputError.
Layout round_robin_layout(const Job& job, int units, int ranks);

// Gives a notice if a round-robin plan leaves its ranks idle for much of a step.
void mention_idle_rotation(const Plan& plan, Reporter& reporter);

}  // namespace strata::planner
