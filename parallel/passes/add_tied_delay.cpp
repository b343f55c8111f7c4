#include <algorithm>

#include "parallel/passes/passes.h"

namespace strata::inline parallel {

Program add_tied_delay(Program program, const RankPlan& rank_plan) {
  if (rank_plan.model().tied_group < 0 || !delays_tied_gradient(rank_plan.layout())) return program;
  const auto is_delayed = [](const Action& action) {
    return action.unit == 0 && action.kind == ActionKind::backward_weights;
  };
  auto left = std::count_if(program.actions.begin(), program.actions.end(), is_delayed);

  std::vector<Action> actions, held;
  actions.reserve(program.actions.size());
  for (Action& action : program.actions) {
    if (!is_delayed(action)) {
      actions.push_back(std::move(action));
      continue;
    }
    held.push_back(std::move(action));
    if (--left > 0 && std::ssize(held) < rank_plan.plan().tie_period) continue;
    for (Action& each : held) {
      each.visit = held.back().visit;
      each.time = held.back().time;
      actions.push_back(std::move(each));
    }
    held.clear();
  }
  program.actions = std::move(actions);
  return program;
}

}  // namespace strata::inline parallel
