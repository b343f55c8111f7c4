#pragma once

// The verifier trusts no pass: it replays the finished programs. Each check throws an Error that names the
// program, the action and the fault.

#include <vector>

#include "core/error.h"
#include "parallel/plan.h"
#include "parallel/program.h"

namespace strata {

// All the checks below.
void verify(const std::vector<Program>& programs, const Plan& plan);

// Budgets hold, state has the same place in every program, and each read finds what was written to its
// buffer.
void verify_memory(const std::vector<Program>& programs, const Plan& plan);

// Whichever program follows which, actions that touch the same bytes cannot overlap unless both only read.
void verify_order(const std::vector<Program>& programs);

// Each use of a group by each micro-batch reaches its gradient exactly once, the norm counts each complete
// gradient once, and each group is updated once, before its weights are used or its gradient is overwritten.
void verify_gradients(const Program& program, const Plan& plan);

Error program_fault(const Program& program, std::string_view fault);
Error program_fault(const Program& program, const Action& action, std::string_view fault);

}  // namespace strata
