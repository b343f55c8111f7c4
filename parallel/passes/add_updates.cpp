#include "parallel/passes/chunks.h"
#include "parallel/passes/insertions.h"
#include "parallel/passes/passes.h"

namespace strata::inline parallel {
namespace {

Action update_action(const State::Group& state, int group, Range part, StreamKind stream) {
  Action update = {.kind = ActionKind::update, .stream = stream, .group = group};
  bind(update, Role::gradient, state.gradient, Access::read, part);
  bind(update, Role::master, state.master, Access::update, part);
  for (const BufferId id : state.optimizer) bind(update, Role::optimizer, id, Access::update, part);
  if (state.weights != state.master) bind(update, Role::weights, state.weights, Access::write, part);
  return update;
}

// Deals chunks to the host and the device in the plan's ratio. They alternate, so both are always at work.
class Dealer {
 public:
  explicit Dealer(double host_share) : host_share_(host_share) {}

  StreamKind deal(Range chunk) {
    const auto elements = static_cast<double>(chunk.count);
    owed_to_host_ += host_share_ * elements;
    if (owed_to_host_ < elements / 2 && host_share_ < 1) return StreamKind::device_update;
    owed_to_host_ -= elements;
    return StreamKind::host_update;
  }

 private:
  double host_share_;
  double owed_to_host_ = 0;
};

}  // namespace

Program add_updates(Program program, const RankPlan& rank_plan) {
  if (!updates(program.kind)) return program;
  const Offload& offload = rank_plan.plan().offload;
  Dealer dealer(offload.host_update_share);

  Insertions insertions;
  std::vector<bool> updated(rank_plan.plan().group_count());
  const auto update_once = [&](size_t index, int group) {
    if (updated[group] || !rank_plan.placement(group).updates()) return;
    updated[group] = true;
    const State::Group& state = program.state.groups[group];
    const Range shard = rank_plan.placement(group).shard;
    const Offload::Homes homes = offload.homes_of(group);
    if (homes == Offload::Homes())
      return insertions.before(index, update_action(state, group, shard, StreamKind::compute));
    for (const Range chunk :
         cut_evenly(shard, offload.chunk_elements,
                    granule_of(rank_plan.model().groups[group].spec, rank_plan.plan().optimizer))) {
      const StreamKind stream =
          homes.optimizer == Tier::device ? StreamKind::device_update : dealer.deal(chunk);
      insertions.before(index, update_action(state, group, chunk, stream));
    }
  };

  // Shared weights may be needed on any rank.
  for (const UnitCost& unit : rank_plan.model().units) {
    for (const int group : unit.groups) {
      if (rank_plan.placement(group).shares_weights) update_once(0, group);
    }
  }
  for (size_t index = 0; index < program.actions.size(); ++index) {
    const Action& action = program.actions[index];
    if (action.group >= 0) update_once(index, action.group);
    if (!action.runs_unit()) continue;
    for (const int group : rank_plan.model().units[action.unit].groups) {
      if (action.needs(rank_plan.model().groups[group])) update_once(index, group);
    }
  }
  for (int group = 0; group < rank_plan.plan().group_count(); ++group)
    update_once(program.actions.size(), group);
  return insertions.into(std::move(program));
}

}  // namespace strata::inline parallel
