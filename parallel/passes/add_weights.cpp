#include <utility>

#include "parallel/passes/insertions.h"
#include "parallel/passes/passes.h"

namespace strata::inline parallel {
namespace {

// `whole` may be the buffer that holds the shard.
Action gather(const Program& program, const RankPlan& rank_plan, int group, BufferId whole) {
  const BufferId kept = program.state.groups[group].weights;
  Action action = collective_action(ActionKind::gather,
                                    rank_plan.gather_group(rank_plan.placement(group).sharers), group);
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
  std::optional<size_t> previous;  // the last action that was the first of its visit to need some group
  for (size_t index = 0; index < program.actions.size(); ++index) {
    Action& action = program.actions[index];
    if (!action.reads_weights()) continue;
    const std::vector<int>& own = rank_plan.model().units[action.unit].groups;
    if (std::exchange(last_visit[action.unit], action.visit) != action.visit)
      bound[action.unit].assign(own.size(), kNoBuffer);
    const size_t ahead = previous.value_or(index);
    for (size_t number = 0; number < own.size(); ++number) {
      const int group = own[number];
      if (!action.needs(rank_plan.model().groups[group])) continue;
      BufferId& whole = bound[action.unit][number];
      if (whole == kNoBuffer) {
        const Placement& placement = rank_plan.placement(group);
        whole = placement.gathers_weights
                    ? program.add(
                          part_of_group(Role::weights, group, plan.dtype_of(group), {0, placement.elements}))
                    : program.state.groups[group].weights;
        if (placement.gathers_weights || outdated[group])
          insertions.before(ahead, gather(program, rank_plan, group, whole));
        outdated[group] = false;
        previous = index;
      }
      bind(action, Role::weights, whole, Access::read);
    }
  }

  for (int group = 0; group < groups; ++group) {
    const BufferId whole = program.state.groups[group].weights;
    if (outdated[group]) insertions.before(program.actions.size(), gather(program, rank_plan, group, whole));
  }
  return insertions.into(std::move(program));
}

}  // namespace strata::inline parallel
