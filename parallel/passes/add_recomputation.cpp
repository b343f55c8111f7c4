#include "parallel/passes/passes.h"

namespace strata {

Program add_recomputation(Program program, const Plan& plan) {
  std::vector<Action> actions;
  for (Action& action : program.actions) {
    if (action.kind == ActionKind::backward_input && plan.recompute[action.unit] != Recompute::none) {
      const bool full = plan.recompute[action.unit] == Recompute::full;
      actions.push_back({.kind = full ? ActionKind::recompute : ActionKind::restore_cheap,
                         .unit = action.unit,
                         .micro_batch = action.micro_batch});
    }
    actions.push_back(std::move(action));
  }
  program.actions = std::move(actions);
  return program;
}

}  // namespace strata
