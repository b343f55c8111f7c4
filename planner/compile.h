#pragma once

// The list of passes, which turns a plan into one rank's programs.

#include <vector>

#include "parallel/program.h"

namespace strata::planner {

// Those that the plan's purpose calls for, over one buffer layout. Any may follow any other, so long as each
// update follows a step.
std::vector<Program> compile(const RankPlan& rank_plan);

// A program as far as the passes that join ranks. Its exchanges are final, and do not depend on the tiers.
Program lay_out_communication(const RankPlan& rank_plan, ProgramKind kind);

// For the search, which needs only parts of that.
std::vector<ProgramKind> kinds_for(Purpose purpose);
Program lay_out(const RankPlan& rank_plan, ProgramKind kind);  // without its snapshots and waits
Program compile_steady_step(const RankPlan& rank_plan);        // as if it were the job's only program

}  // namespace strata::planner
