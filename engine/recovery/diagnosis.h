#pragma once

// Looks into a rank's state, for `Health`.

#include <optional>
#include <string>

#include "core/ranks.h"
#include "engine/loader.h"

namespace strata::engine {

// Says where a step that was just skipped first went wrong: in which tensor, on which rank, and with which
// sample. It costs up to a forward pass and a look at all weights. `first_sample` is the number of the
// batch's first. All ranks call this, and get the same sentences.
std::string explain_bad_step(Engine& engine, const planner::CompiledPlan& plan, const StepResult& result,
                             Loader& loader, Range batch, Ranks& ranks);

// Whether some ranks hold the same weights, and so can be compared.
bool has_replicas(const Layout& layout);

// Applies the pending update, and compares checksums of the weights among the ranks that should have the same
// bits. The failure blames a rank only if the others outvote it. All ranks call this, and get the same
// answer.
std::optional<Failure> compare_replicas(Engine& engine, const planner::CompiledPlan& plan, Ranks& ranks);

}  // namespace strata::engine
