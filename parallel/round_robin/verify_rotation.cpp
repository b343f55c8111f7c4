#include <algorithm>
#include <set>
#include <tuple>

#include "parallel/round_robin/rotation.h"
#include "parallel/round_robin/round_robin.h"
#include "parallel/verifier/verify.h"

namespace strata::inline parallel {
namespace {

// Follows each term of the rank's gradients: a use of a group by one of its own micro-batches, or a message.
// Every use belongs to one rank and every message to one pair, so if no rank loses or repeats a term, each
// owner ends with each use once.
class Terms {
 public:
  Terms(const Program& program, const RankPlan& rank_plan)
      : program_(program),
        rank_plan_(rank_plan),
        rotation_(rank_plan.plan()),
        sums_(program.buffers.size()),
        groups_(rank_plan.plan().group_count()) {}

  void follow(const Action& action) {
    if (action.runs_unit()) return follow_unit(action);
    if (action.moves()) return;
    const Binding* source = gradient_in(action, Role::source);
    const Binding* target = gradient_in(action, Role::target);
    if (action.kind == ActionKind::update) {
      require(action, sums_[kept(action.group)].state == Sum::State::stale,
              "comes after the gradient is overwritten");
    } else if (action.kind == ActionKind::measure) {
      require(action, action.bindings.at(0).buffer == kept(action.group), "measures another gradient");
      groups_[action.group].settled += take(action, action.bindings[0]);
    } else if (action.kind == ActionKind::exchange && source != nullptr) {
      require(action, action.bindings.size() == 1 && source->peer == rank_plan_.layout().owners[action.group],
              "sends a gradient past its owner");
      groups_[action.group].settled += take(action, *source);
    } else if (action.kind == ActionKind::exchange && target != nullptr) {
      require(action, action.bindings.size() == 1, "receives more than one gradient");
      put(action, *target, 1);
      ++groups_[action.group].received;
    } else if (action.kind == ActionKind::add) {
      require(action, source != nullptr && target != nullptr && target->access == Access::update,
              "adds something else than its group's gradient");
      put(action, *target, take(action, *source));
    } else if (target != nullptr) {
      require(action, sums_[target->buffer].state == Sum::State::stale, "overwrites a gradient");
    }
  }

  void finish() const {
    std::vector<size_t> uses(groups_.size());
    for (int unit = 0; trains(program_.kind) && unit < rank_plan_.plan().unit_count(); ++unit) {
      for (int micro_batch = 0; micro_batch < rank_plan_.plan().micro_batches; ++micro_batch) {
        for (const int group : rank_plan_.model().units[unit].groups)
          uses[group] += is_own(unit, micro_batch) && !rank_plan_.placement(group).frozen
                             ? rank_plan_.model().calls_for_gradient(unit, group)
                             : 0;
      }
    }
    for (size_t number = 0; number < groups_.size(); ++number) {
      const Group& group = groups_[number];
      if (group.uses.size() != uses[number] || group.settled != std::ssize(group.uses) + group.received)
        throw program_fault(program_, "the gradient of group {} is not complete", number);
    }
  }

 private:
  struct Sum {
    enum class State : uint8_t { stale, open, spent } state = State::stale;
    int64_t terms = 0;
  };
  struct Group {
    std::set<std::tuple<int, int, int>> uses;  // each a unit, a micro-batch and a piece
    int64_t received = 0;
    int64_t settled = 0;  // terms that were sent or measured
  };

  BufferId kept(int group) const { return program_.state.groups.at(group).gradient; }

  bool is_own(int unit, int micro_batch) const {
    return rotation_.rank_of(rotation_.backward_segment(unit), micro_batch) == rank_plan_.rank();
  }

  void require(const Action& action, bool holds, std::string_view fault) const {
    if (!holds) throw program_fault(program_, action, "{}", fault);
  }

  const Binding* gradient_in(const Action& action, Role role) const {
    const Binding* binding = action.find(role);
    if (binding == nullptr || program_.buffers[binding->buffer].role != Role::gradient) return nullptr;
    require(action, program_.buffers[binding->buffer].owner == action.group,
            "moves another group's gradient");
    return binding;
  }

  Sum& whole_sum(const Action& action, const Binding& binding) {
    const int group = program_.buffers[binding.buffer].owner;
    require(action, program_.part_of(binding) == Range{0, rank_plan_.placement(group).elements},
            "takes only a part of a gradient");
    return sums_[binding.buffer];
  }

  void put(const Action& action, const Binding& binding, int64_t terms) {
    Sum& sum = whole_sum(action, binding);
    require(action, sum.state == (binding.access == Access::write ? Sum::State::stale : Sum::State::open),
            sum.state == Sum::State::stale ? "must overwrite its gradient"
                                           : "must add to a gradient that is open");
    sum = {Sum::State::open, sum.terms + terms};
  }

  int64_t take(const Action& action, const Binding& binding) {
    Sum& sum = whole_sum(action, binding);
    require(action, sum.state == Sum::State::open, "takes a gradient that is not open");
    sum.state = Sum::State::spent;
    return sum.terms;
  }

  void follow_unit(const Action& action) {
    for (const int group : rank_plan_.model().units.at(action.unit).groups) {
      if (!action.computes_gradient_of(rank_plan_.model().groups[group])) continue;
      const Binding* binding = program_.find(action, Role::gradient, group);
      require(action, binding != nullptr, "lacks a gradient");
      require(action,
              is_own(action.unit, action.micro_batch) &&
                  groups_[group].uses.emplace(action.unit, action.micro_batch, action.piece).second,
              "repeats a backward pass");
      put(action, *binding, 1);
    }
  }

  const Program& program_;
  const RankPlan& rank_plan_;
  Rotation rotation_;
  std::vector<Sum> sums_;  // by buffer
  std::vector<Group> groups_;
};

}  // namespace

void verify_owned_gradients(const Program& program, const RankPlan& rank_plan) {
  Terms terms(program, rank_plan);
  for (const Action& action : program.actions) terms.follow(action);
  terms.finish();
}

void verify_fences(const Program& program, const RankPlan& rank_plan) {
  const int64_t shared_end = shared_bytes(program);
  for (const Buffer& buffer : program.buffers) {
    const bool is_weights = buffer.persistent && buffer.role == Role::weights;
    if (!buffer.is_chunked() && is_weights != (buffer.tier == Tier::host && buffer.offset < shared_end))
      throw program_fault(program, "{} is on the wrong side of the shared memory", to_text(buffer));
  }

  std::vector<int> fences(program.buffers.size());  // that each buffer has passed
  for (const Action& action : program.actions) {
    for (const Binding& binding : action.bindings) {
      const Buffer& buffer = program.buffers[binding.buffer];
      if (!buffer.shared) continue;
      const auto require = [&](bool holds, std::string_view fault) {
        if (!holds) throw program_fault(program, action, "{} {}", fault, to_text(buffer));
      };
      int& passed = fences[binding.buffer];
      require(passed < 2, "comes after the last fence of");
      if (action.kind == ActionKind::fence) {
        require(action.process_group == ProcessGroup::shard && binding.access == Access::update &&
                    program.part_of(binding) == buffer.elements(),
                "does not order");
        ++passed;
      } else if (passed == 0) {
        require(!rank_plan.placement(buffer.owner).shard.empty(), "comes before the owner has given up");
      } else {
        require(binding.access == Access::read, "writes while other ranks may read");
      }
    }
  }
  if (std::find(fences.begin(), fences.end(), 1) != fences.end())
    throw program_fault(program, "shared weights do not go back to their owner");
}

}  // namespace strata::inline parallel
