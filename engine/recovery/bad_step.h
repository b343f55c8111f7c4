#pragma once

#include <string>

#include "core/ranks.h"
#include "engine/run/engine.h"

namespace strata::engine {

// Says where a step that was just skipped first went wrong: in which tensor, on which rank, and with which
// sample. It costs up to a forward pass and a look at all weights. `first_sample` is the number of the
// batch's first. All ranks call this, and get the same sentences.
std::string explain_bad_step(Engine& engine, const planner::CompiledPlan& plan, const StepResult& result,
                             std::span<const Sequence> batch, int64_t first_sample, Ranks& ranks);

}  // namespace strata::engine
