#include "parallel/passes/passes.h"

namespace strata {

Program add_updates(Program program, const Plan& plan) {
  if (program.kind != ProgramKind::steady_step && program.kind != ProgramKind::drain) return program;

  std::vector<Action> actions;
  std::vector<bool> updated(plan.group_count());
  const auto update_once = [&](int group) {
    if (updated[group]) return;
    updated[group] = true;
    const State::Group& state = program.state.groups[group];
    Action update = {.kind = ActionKind::update, .group = group};
    bind(update, Role::gradient, state.gradient, Access::read);
    bind(update, Role::master, state.master, Access::update);
    bind(update, Role::first_moment, state.first_moment, Access::update);
    bind(update, Role::second_moment, state.second_moment, Access::update);
    if (state.weights != state.master) bind(update, Role::weights, state.weights, Access::write);
    actions.push_back(std::move(update));
  };

  for (Action& action : program.actions) {
    if (action.runs_unit()) {
      for (const int group : plan.model.units[action.unit].groups) update_once(group);
    }
    actions.push_back(std::move(action));
  }
  for (int group = 0; group < plan.group_count(); ++group) update_once(group);
  program.actions = std::move(actions);
  return program;
}

}  // namespace strata
