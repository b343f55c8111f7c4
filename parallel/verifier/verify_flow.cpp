#include <map>

#include "parallel/verifier/verify.h"

namespace strata::inline parallel {
namespace {

void check_activations(const Program& program, const Action& action) {
  const auto expect = [&](bool needed, Role role, Role content, int unit) {
    const Binding* binding = action.find(role);
    const Buffer wanted = {.role = content, .owner = unit, .micro_batch = action.micro_batch};
    const auto is_wanted = [&](const Buffer& buffer) {
      return buffer.role == content && buffer.owner == unit && buffer.micro_batch == action.micro_batch;
    };
    if (binding == nullptr ? needed : !is_wanted(program.buffers[binding->buffer]))
      throw program_fault(program, action, "lacks {}", to_text(wanted));
  };
  const bool backward =
      action.kind == ActionKind::backward_input || action.kind == ActionKind::backward_weights;
  expect(action.reads_weights() && action.unit > 0, Role::input, Role::output, action.unit - 1);
  expect(backward, Role::d_output, Role::d_output, action.unit);
  expect(false, Role::d_input, Role::d_output, action.unit - 1);
  for (const Role role : {Role::output, Role::kept, Role::cheap, Role::pending})
    expect(false, role, role, action.unit);
}

// The messages of one exchange fill their buffer. State has padding, which stays as it is.
void check_receives(const Program& program, const Action& action, const RankPlan& rank_plan) {
  std::map<BufferId, std::vector<Range>> received;
  for (const Binding& binding : action.bindings) {
    if (binding.role == Role::target) received[binding.buffer].push_back(program.part_of(binding));
  }
  for (auto& [id, parts] : received) {
    Range wanted = program.buffers[id].elements();
    if (action.group >= 0 && rank_plan.placement(action.group).tie != Placement::Tie::none)
      wanted = overlap(rank_plan.placement(action.group).shard, {0, rank_plan.own_tied_elements().count});
    if (!tile(std::move(parts), wanted))
      throw program_fault(program, action, "does not fill {}", to_text(program.buffers[id]));
  }
}

// The calls for a unit's pieces follow each other, all of them and in order.
class Pieces {
 public:
  Pieces(const Program& program, const RankPlan& rank_plan) : program_(program), rank_plan_(rank_plan) {}

  void follow(const Action& action) {
    if (action.kind == ActionKind::backward_weights || action.kind == ActionKind::restore_cheap) return;
    const UnitCost& cost = rank_plan_.model().units.at(action.unit);
    const bool backward = action.kind == ActionKind::backward_input;
    const bool follows = last_ == nullptr ? action.opens(cost)
                                          : action.kind == last_->kind && action.unit == last_->unit &&
                                                action.micro_batch == last_->micro_batch &&
                                                action.piece == last_->piece + (backward ? -1 : 1);
    if (!follows) throw program_fault(program_, action, "is out of turn among the pieces of a unit");
    last_ = action.piece == (backward ? 0 : cost.pieces - 1) ? nullptr : &action;
  }

  void finish() const {
    if (last_ != nullptr) throw program_fault(program_, *last_, "lacks the call for the next piece");
  }

 private:
  const Program& program_;
  const RankPlan& rank_plan_;
  const Action* last_ = nullptr;  // unless that was for the last piece
};

// Follows how new each buffer of weights is.
class Weights {
 public:
  Weights(const Program& program, const RankPlan& rank_plan)
      : program_(program),
        rank_plan_(rank_plan),
        ages_(program.buffers.size(), Age::old),
        updated_(rank_plan.plan().group_count()) {
    for (int group = 0; group < rank_plan.plan().group_count(); ++group) {
      const Placement& placement = rank_plan.placement(group);
      const int64_t filled =
          placement.tie == Placement::Tie::borrows ? rank_plan.own_tied_elements().count : placement.elements;
      if (kept(group) == kNoBuffer) continue;
      if (!updates(program.kind) || placement.frozen) {
        ages_[kept(group)] = Age::all_new;
      } else if (overlap(placement.shard, {0, filled}).empty()) {
        renew_shard(group);
      }
    }
  }

  void follow(const Action& action) {
    const Binding* source = action.find(Role::source);
    const Binding* target = action.find(Role::target);
    const bool passes_weights = action.kind == ActionKind::exchange &&
                                program_.buffers[action.bindings.at(0).buffer].role == Role::weights;
    if (action.kind == ActionKind::update || (passes_weights && target != nullptr)) {
      if (ages_[kept(action.group)] != Age::old)
        throw program_fault(program_, action, "updates a shard again");
      if (passes_weights || completes_shard(action)) renew_shard(action.group);
    } else if (action.kind == ActionKind::gather || passes_weights) {
      if (kept(action.group) != kNoBuffer && ages_[kept(action.group)] == Age::old)
        throw program_fault(program_, action, "sends weights before their update");
      if (passes_weights) return;
      if (source == nullptr ? !rank_plan_.placement(action.group).shard.empty()
                            : source->buffer != kept(action.group))
        throw program_fault(program_, action, "does not send the rank's shard");
      if (source != nullptr) expect_shard(action, *source);
      if (target != nullptr && program_.buffers[target->buffer].owner == action.group)
        ages_[target->buffer] = Age::all_new;
    } else if (action.reads_weights()) {
      for (const int group : rank_plan_.model().units.at(action.unit).groups) {
        if (action.needs(rank_plan_.model().groups[group])) expect_whole(action, group);
      }
    }
  }

  void finish() const {
    for (int group = 0; group < rank_plan_.plan().group_count(); ++group) {
      if (kept(group) != kNoBuffer && ages_[kept(group)] != Age::all_new)
        throw program_fault(program_, "the update does not reach the weights of group {}", group);
    }
  }

 private:
  enum class Age : uint8_t { old, shard_new, all_new };

  BufferId kept(int group) const { return program_.state.groups.at(group).weights; }

  void renew_shard(int group) {
    const Placement& placement = rank_plan_.placement(group);
    ages_[kept(group)] = placement.sharded() && !placement.gathers_weights ? Age::shard_new : Age::all_new;
  }

  // The updates of a shard's chunks come in order.
  bool completes_shard(const Action& update) {
    const Range shard = rank_plan_.placement(update.group).shard;
    const Range next = {shard.first + updated_[update.group], program_.part_of(update.bindings.at(0)).count};
    for (const Binding& binding : update.bindings) {
      if (program_.buffers[binding.buffer].owner != update.group || program_.part_of(binding) != next ||
          next.end() > shard.end())
        throw program_fault(program_, update, "is not bound to the rank's shard");
    }
    updated_[update.group] += next.count;
    return next.end() == shard.end();
  }

  void expect_shard(const Action& action, const Binding& binding) const {
    if (program_.buffers[binding.buffer].owner != action.group ||
        program_.part_of(binding) != rank_plan_.placement(action.group).shard)
      throw program_fault(program_, action, "is not bound to the rank's shard");
  }

  void expect_whole(const Action& action, int group) const {
    const Binding* binding = program_.find(action, Role::weights, group);
    if (binding == nullptr || ages_[binding->buffer] != Age::all_new ||
        program_.part_of(*binding) != Range{0, rank_plan_.placement(group).elements})
      throw program_fault(program_, action, "lacks the whole, updated weights of group {}", group);
  }

  const Program& program_;
  const RankPlan& rank_plan_;
  std::vector<Age> ages_;
  std::vector<int64_t> updated_;  // elements, by group
};

}  // namespace

void verify_flow(const Program& program, const RankPlan& rank_plan) {
  Weights weights(program, rank_plan);
  Pieces pieces(program, rank_plan);
  for (const Action& action : program.actions) {
    if (action.process_group && action.stream != stream_of(*action.process_group))
      throw program_fault(program, action, "is not on its process group's stream");
    if (action.runs_unit()) {
      check_activations(program, action);
      pieces.follow(action);
    }
    if (action.kind == ActionKind::exchange) check_receives(program, action, rank_plan);
    weights.follow(action);
  }
  weights.finish();
  pieces.finish();
}

}  // namespace strata::inline parallel
