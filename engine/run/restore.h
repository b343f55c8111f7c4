#pragma once

#include "checkpoint/reader.h"
#include "engine/run/state_access.h"
#include "planner/compiled_plan.h"

namespace strata::engine {

// Fills a rank's weights and optimizer state, in any tier and dtype, from a checkpoint that has them all. Its
// padding is zero already. Needs an idle stream, and leaves it idle.
void restore_state(checkpoint::Reader& reader, const Model& model, const OptimizerState& state,
                   const Program& program, const Memory& memory, StateAccess& access, Stream& stream);

}  // namespace strata::engine
