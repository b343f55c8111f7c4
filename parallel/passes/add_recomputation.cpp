#include "parallel/passes/insertions.h"
#include "parallel/passes/passes.h"

namespace strata::inline parallel {

Program add_recomputation(Program program, const RankPlan& rank_plan) {
  Insertions insertions;
  for (size_t index = 0; index < program.actions.size(); ++index) {
    if (program.actions[index].kind != ActionKind::backward_input) continue;
    Action again = program.actions[index];
    const UnitCost& cost = rank_plan.model().units[again.unit];
    const Recompute recompute = rank_plan.plan().recompute[again.unit];
    if (recompute == Recompute::none || !again.opens(cost)) continue;
    again.kind = recompute == Recompute::full ? ActionKind::recompute : ActionKind::restore_cheap;
    if (recompute == Recompute::full) again.piece = 0;
    for (; again.piece < cost.pieces; ++again.piece) insertions.before(index, again);
  }
  return insertions.into(std::move(program));
}

}  // namespace strata::inline parallel
