#pragma once

#include "core/device.h"
#include "core/ranks.h"
#include "job/job.h"
#include "models/model.h"
#include "planner/compiled_plan.h"

namespace strata::engine {

// All ranks. Reports the device, the layout, the plan and its memory, as the start-up summary has them.
void report_setup(const Job& job, const planner::CompiledPlan& plan, const Model& model, Device& device,
                  Ranks& ranks);

}  // namespace strata::engine
