#pragma once

// A plan in the words of the start-up summary, for one rank.

#include <optional>
#include <string>

#include "offload/fill_tiers.h"
#include "planner/compiled_plan.h"

namespace strata::engine {

std::string describe_batches(const planner::CompiledPlan& plan);

// All that it takes on the device and the host, and for what.
std::string describe_memory(const planner::CompiledPlan& plan);

// That of the blocks, or none if they differ.
std::optional<Recompute> common_recomputation(const Plan& plan);

// The tier of each kind of thing, or none where it has several.
offload::TierWishes common_tiers(const planner::CompiledPlan& plan);

// These are for a plan that offloads.
std::string describe_homes(const planner::CompiledPlan& plan);
std::string describe_tiers(const planner::CompiledPlan& plan);
std::string describe_traffic(const planner::CompiledPlan& plan);  // of training

}  // namespace strata::engine
