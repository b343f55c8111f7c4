#pragma once

// A plan as the user gets to see it: in the start-up summary, job.yaml and memory.json.

#include "core/device.h"
#include "core/ranks.h"
#include "job/job.h"
#include "models/model.h"
#include "offload/fill_tiers.h"
#include "planner/compiled_plan.h"

namespace strata::engine {

// All ranks. Reports the device, the layout, the plan and its memory, as the start-up summary has them.
void report_setup(const Job& job, const planner::CompiledPlan& plan, const Model& model, Device& device,
                  Ranks& ranks);

// That of the blocks, or none if they differ.
std::optional<Recompute> common_recomputation(const Plan& plan);

// The tier of each kind of thing, or none where it has several.
offload::TierWishes common_tiers(const planner::CompiledPlan& plan);

// The text of memory.json: what each rank's programs keep in each tier. All ranks call this, and the first
// gets it.
std::string gather_memory_record(const std::vector<Program>& programs, RankGroup& ranks);

}  // namespace strata::engine
