#include <utility>

#include "parallel/passes/insertions.h"
#include "parallel/passes/passes.h"

namespace strata::inline parallel {
namespace {

// `whole` may be the buffer that holds the shard.
Action gather(const Program& program, const RankPlan& rank_plan, int group, BufferId whole) {
  const BufferId kept = program.state.groups[group].weights;
  Action action = collective_action(ActionKind::gather, rank_plan.gather_group(), group);
  bind(action, Role::source, kept, Access::read, rank_plan.placement(group).shard);
  bind(action, Role::target, whole, Access::write);
  return action;
}

}  // namespace

Program add_weights(Program program, const RankPlan& rank_plan) {
  const Plan& plan = rank_plan.plan();
  const int groups = plan.group_count();
  // Weights that are kept whole but updated in shards are gathered once, after the update.
  std::vector<bool> outdated(groups);
  for (int group = 0; group < groups; ++group) {
    const Placement& placement = rank_plan.placement(group);
    outdated[group] =
        updates(program.kind) && !placement.frozen && placement.sharded() && !placement.gathers_weights;
  }

  Insertions insertions;
  std::vector<int> last_visit(plan.unit_count(), -1);
  std::vector<std::vector<BufferId>> bound(plan.unit_count());  // in that visit, for each of its groups
  std::optional<size_t> previous;  // the action that opened the visit of the unit before
  for (size_t index = 0; index < program.actions.size(); ++index) {
    Action& action = program.actions[index];
    if (!action.reads_weights()) continue;
    if (std::exchange(last_visit[action.unit], action.visit) != action.visit) {
      bound[action.unit].clear();
      for (const int group : rank_plan.model().units[action.unit].groups) {
        const Placement& placement = rank_plan.placement(group);
        BufferId whole = program.state.groups[group].weights;
        if (placement.gathers_weights)
          whole =
              program.add(part_of_group(Role::weights, group, plan.dtype_of(group), {0, placement.elements}));
        if (placement.gathers_weights || outdated[group])
          insertions.before(previous.value_or(index), gather(program, rank_plan, group, whole));
        outdated[group] = false;
        bound[action.unit].push_back(whole);
      }
      previous = index;
    }
    for (const BufferId whole : bound[action.unit]) bind(action, Role::weights, whole, Access::read);
  }

  for (int group = 0; group < groups; ++group) {
    const BufferId whole = program.state.groups[group].weights;
    if (outdated[group]) insertions.before(program.actions.size(), gather(program, rank_plan, group, whole));
  }
  return insertions.into(std::move(program));
}

}  // namespace strata::inline parallel
