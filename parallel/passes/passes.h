#pragma once

// The passes that turn a plan into programs, in the order they run. Each is a pure function with one concern.

#include <vector>

#include "parallel/plan.h"
#include "parallel/program.h"

namespace strata {

// The schedule: only the order in which units run on micro-batches.
Program order_compute(const Plan& plan, ProgramKind kind);

// Puts a unit's recomputation just before its backward pass.
Program add_recomputation(Program program, const Plan& plan);

// Declares the persistent buffers, and binds weights and gradients to the units that use them.
Program add_state(Program program, const Plan& plan);

// Binds what flows between units, and from each unit's forward pass to its backward pass.
Program add_activations(Program program, const Plan& plan);

// Brings each micro-batch to the device while the one before it is computed.
Program add_batches(Program program, const Plan& plan);

// Puts each group's pending update just ahead of its first use.
Program add_updates(Program program, const Plan& plan);

// Takes each gradient's norm as it completes, and brings loss, norm or logits to the host.
Program add_results(Program program, const Plan& plan);

// Gives every buffer an offset. Buffers share bytes unless they are live at the same point of the program.
Program assign_buffers(Program program);

// Orders every two actions that touch the same bytes from different streams, across programs too.
std::vector<Program> add_waits(std::vector<Program> programs);

}  // namespace strata
