#pragma once

#include <optional>

#include "core/ranks.h"
#include "engine/run/engine.h"

namespace strata::engine {

// Whether some ranks hold the same weights, and so can be compared.
bool has_replicas(const Layout& layout);

// Applies the pending update, and compares checksums of the weights among the ranks that should have the same
// bits. The failure blames a rank only if the others outvote it. All ranks call this, and get the same
// answer.
std::optional<Failure> compare_replicas(Engine& engine, const planner::CompiledPlan& plan, Ranks& ranks);

}  // namespace strata::engine
