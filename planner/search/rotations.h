#pragma once

// The round-robin plans. Each takes some cards of one node, and the engine cuts its segments itself, so there
// are few of them.

#include "planner/outcome.h"

namespace strata::planner {

// Simulates those that the job's keys allow, and whose compute alone takes less than `seconds`. If the job
// asks for this order, the engine's refusal is an InputError.
std::vector<Outcome> try_rotations(const Problem& problem, double seconds, double actions,
                                   const SimulationOptions& options);

}  // namespace strata::planner
