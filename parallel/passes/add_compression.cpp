#include "parallel/passes/passes.h"

namespace strata::inline parallel {

Program add_compression(Program program, const RankPlan& rank_plan) {
  if (program.state.staging == kNoBuffer) return program;
  std::vector<int> counts(rank_plan.plan().group_count());
  for (Action& action : program.actions) {
    if (!action.scatters() && !action.sums_copies()) continue;
    if (!rank_plan.compresses(action.group, action.process_group.value())) continue;
    action.kind =
        action.scatters() ? ActionKind::compressed_reduce_scatter : ActionKind::compressed_all_reduce;
    action.reduction = counts[action.group]++;
    bind(action, Role::scratch, program.state.staging, Access::write);
  }
  return program;
}

}  // namespace strata::inline parallel
