#include "parallel/passes/insertions.h"
#include "parallel/passes/passes.h"

namespace strata {

Program add_updates(Program program, const Seat& seat) {
  if (!updates(program.kind)) return program;

  Insertions insertions;
  std::vector<bool> updated(seat.plan().group_count());
  const auto update_once = [&](size_t index, int group) {
    if (updated[group] || !seat.placement(group).updates()) return;
    updated[group] = true;
    const State::Group& state = program.state.groups[group];
    const Range shard = seat.placement(group).shard;
    Action update = {.kind = ActionKind::update, .group = group};
    bind(update, Role::gradient, state.gradient, Access::read, shard);
    bind(update, Role::master, state.master, Access::update, shard);
    bind(update, Role::first_moment, state.first_moment, Access::update);
    bind(update, Role::second_moment, state.second_moment, Access::update);
    if (state.weights != state.master) bind(update, Role::weights, state.weights, Access::write, shard);
    insertions.before(index, std::move(update));
  };

  for (size_t index = 0; index < program.actions.size(); ++index) {
    const Action& action = program.actions[index];
    if (action.group >= 0) update_once(index, action.group);
    if (!action.runs_unit()) continue;
    for (const int group : seat.model().units[action.unit].groups) update_once(index, group);
  }
  for (int group = 0; group < seat.plan().group_count(); ++group) update_once(program.actions.size(), group);
  return insertions.into(std::move(program));
}

}  // namespace strata
