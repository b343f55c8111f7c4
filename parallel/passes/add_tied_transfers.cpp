#include "parallel/passes/passes.h"

namespace strata::inline parallel {
namespace {

// Of the tied matrix.
Range unpadded_shard(const RankPlan& rank_plan) {
  const int64_t filled = rank_plan.own_tied_elements().count;
  return overlap(rank_plan.placement(rank_plan.model().tied_group).shard, {0, filled});
}

// Sends the rank's shard to those of the other stage who have some of the same elements, or receives it from
// them. The stages may cut the matrix differently, and have different numbers of copies.
Action exchange_shard(const RankPlan& rank_plan, BufferId buffer, bool sends) {
  const int group = rank_plan.model().tied_group;
  const int other_number = rank_plan.stage_number() == 0 ? rank_plan.layout().stage_count() - 1 : 0;
  const Stage& other = rank_plan.layout().stages[other_number];
  const ModelCost& other_model = rank_plan.plan().models[other_number];
  const int64_t own_start = rank_plan.own_tied_elements().first;
  const int own_copy = rank_plan.replica() / rank_plan.stage().shard_group;

  Action action = collective_action(ActionKind::exchange, ProcessGroup::world, group);
  for (int index = 0; index < other.tensor; ++index) {
    const Range filled = tied_elements(other, index, other_model);
    const std::vector<int64_t> cuts =
        slab_cuts(other, index, other_model.groups[group], rank_plan.plan().optimizer);
    for (int replica = 0; replica < other.replicas(); ++replica) {
      const int copy = replica / other.shard_group, sharer = replica % other.shard_group;
      if (sends ? copy % rank_plan.stage().copies() != own_copy : own_copy % other.copies() != copy) continue;
      const Range theirs = overlap({filled.first + cuts[sharer], cuts[sharer + 1] - cuts[sharer]}, filled);
      bind_message(action, buffer, overlap(theirs.from(own_start), unpadded_shard(rank_plan)),
                   other.rank_at(replica, index), sends);
    }
  }
  return action;
}

}  // namespace

// The weights are a stage's first transfer and the gradient its last, which keeps the order of the whole job.
Program add_tied_transfers(Program program, const RankPlan& rank_plan) {
  const int group = rank_plan.model().tied_group;
  if (group < 0 || rank_plan.placement(group).frozen ||
      rank_plan.placement(group).tie == Placement::Tie::none || unpadded_shard(rank_plan).empty())
    return program;
  const bool lends = rank_plan.placement(group).tie == Placement::Tie::lends;
  const State::Group state = program.state.groups[group];

  if (updates(program.kind))
    program.actions.insert(program.actions.begin(), exchange_shard(rank_plan, state.weights, lends));
  if (trains(program.kind)) {
    const BufferId lent =
        lends ? program.add(part_of_group(Role::gradient, group, DType::f32, unpadded_shard(rank_plan)))
              : state.gradient;
    program.actions.push_back(exchange_shard(rank_plan, lent, !lends));
    if (lends) {
      Action& add = program.actions.emplace_back(Action{.kind = ActionKind::add, .group = group});
      bind(add, Role::source, lent, Access::read);
      bind(add, Role::target, state.gradient, Access::update, unpadded_shard(rank_plan));
    }
  }
  std::erase_if(program.actions, [](const Action& action) {
    return action.kind == ActionKind::exchange && action.bindings.empty();
  });
  return program;
}

}  // namespace strata::inline parallel
