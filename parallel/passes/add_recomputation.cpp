#include "parallel/passes/insertions.h"
#include "parallel/passes/passes.h"

namespace strata::inline parallel {

Program add_recomputation(Program program, const RankPlan& rank_plan) {
  Insertions insertions;
  for (size_t index = 0; index < program.actions.size(); ++index) {
    if (program.actions[index].kind != ActionKind::backward_input) continue;
    Action again = program.actions[index];
    const Recompute recompute = rank_plan.plan().recompute[again.unit];
    again.kind = recompute == Recompute::full ? ActionKind::recompute : ActionKind::restore_cheap;
    if (recompute != Recompute::none) insertions.before(index, std::move(again));
  }
  return insertions.into(std::move(program));
}

}  // namespace strata::inline parallel
