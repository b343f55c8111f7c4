#pragma once

#include <vector>

#include "parallel/plan.h"
#include "parallel/program.h"

namespace strata {

// The programs that the plan's purpose calls for, over one buffer layout. Any may follow any other, so long
// as each update follows a step.
std::vector<Program> compile(const Plan& plan);

// The size of each tier's arena, without the cost of deriving waits.
TierBytes memory_needed(const Plan& plan);

}  // namespace strata
