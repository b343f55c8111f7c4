#pragma once

// A plan in the words of the start-up summary, for one rank.

#include <optional>
#include <string>

#include "offload/fill_tiers.h"
#include "planner/compiled_plan.h"

namespace strata {

std::string describe_batches(const CompiledPlan& plan);

// All that it takes on the device and the host, and for what.
std::string describe_memory(const CompiledPlan& plan);

// That of the blocks, or none if they differ.
std::optional<Recompute> common_recomputation(const Plan& plan);

// The tier of each kind of thing, or none where it has several.
TierWishes common_tiers(const CompiledPlan& plan);

// These are for a plan that offloads.
std::string describe_homes(const CompiledPlan& plan);
std::string describe_tiers(const CompiledPlan& plan);
std::string describe_traffic(const CompiledPlan& plan);  // of training

}  // namespace strata
