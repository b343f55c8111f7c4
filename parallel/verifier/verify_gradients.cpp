#include "core/random.h"
#include "parallel/verifier/verify.h"

namespace strata::inline parallel {
namespace {

// A multiset of uses of a group, as a sum of random numbers.
uint64_t mark_of(int unit, int micro_batch) {
  return random_bits(random_bits(0, unit), micro_batch);
}

// What a buffer of gradients holds.
struct Sum {
  bool is_stale = true;    // the step before's, or garbage
  uint64_t own = 0;        // uses on this rank
  uint64_t scattered = 0;  // those that have been summed with the sharers'
  int sums_over_copies = 0;
  int borrowers_sums = 0;
  bool is_spent = false;  // as a reduction's source

  bool is_open() const { return !is_stale && !is_spent && sums_over_copies == 0 && borrowers_sums == 0; }
};

class Ledger {
 public:
  Ledger(const Program& program, const RankPlan& rank_plan)
      : program_(program),
        rank_plan_(rank_plan),
        sums_(program.buffers.size()),
        expected_(rank_plan.plan().group_count()) {
    const std::vector<int> replicas = deal_micro_batches(rank_plan.stage(), rank_plan.plan().micro_batches);
    for (int micro_batch = 0; micro_batch < std::ssize(replicas); ++micro_batch) {
      if (replicas[micro_batch] != rank_plan.replica()) continue;
      for (int unit = 0; unit < rank_plan.plan().unit_count(); ++unit) {
        if (!rank_plan.runs(unit)) continue;
        for (const int group : rank_plan.model().units[unit].groups)
          expected_[group] += mark_of(unit, micro_batch) * rank_plan.model().calls_for_gradient(unit, group);
      }
    }
  }

  void follow(const Action& action) {
    if (action.runs_unit()) return follow_unit(action);
    if (action.group < 0) return;
    Sum nothing = {.is_stale = false};
    Sum& source = sum_of(action, Role::source, nothing);
    Sum& target = sum_of(action, Role::target, nothing);
    const Placement& placement = rank_plan_.placement(action.group);
    switch (action.kind) {
      case ActionKind::clear:
      case ActionKind::clear_gaps:
        target = {.is_stale = action.kind == ActionKind::clear_gaps};
        break;
      case ActionKind::add:
        require(action, !source.is_stale && !target.is_stale && source.own == 0,
                "adds a gradient that is not ready");
        target.scattered += source.scattered;
        target.borrowers_sums += source.borrowers_sums;
        require(action, covers_same(action), "adds to other elements than it reads");
        break;
      case ActionKind::reduce_scatter:
      case ActionKind::compressed_reduce_scatter: {
        require(action, source.is_open() && action.process_group == placement.sharers,
                "reduces a gradient that is not open");
        const uint64_t all = source.own + source.scattered;
        source.is_spent = true;
        target = {.is_stale = false, .scattered = all, .is_spent = &target == &source};
        require(action, writes_shard(action), "does not write the rank's shard");
        break;
      }
      case ActionKind::all_reduce:
      case ActionKind::compressed_all_reduce:
        require(action, action.process_group == placement.copies && writes_shard(action),
                "does not sum the shard over its copies");
        require(action,
                !target.is_stale && target.borrowers_sums == 0 && holds_all_uses(action.group, target),
                "reduces a gradient that does not have each use once");
        ++target.sums_over_copies;
        break;
      case ActionKind::exchange:
        if (&target != &nothing) target = {.is_stale = false, .borrowers_sums = 1};
        if (&source != &nothing)
          require(action, is_complete(action.group), "sends a gradient that is not complete");
        break;
      case ActionKind::measure:
        require(action, action.bindings.at(0).buffer == kept(action.group) && is_complete(action.group),
                "measures a gradient that is not complete");
        break;
      case ActionKind::update:
        require(action, sums_[kept(action.group)].is_stale, "comes after the gradient is overwritten");
        break;
      default:
        break;
    }
    if (action.scatters() || action.sums_copies()) follow_transport(action);
  }

  void finish() const {
    for (int group = 0; trains(program_.kind) && group < rank_plan_.plan().group_count(); ++group) {
      const Placement& placement = rank_plan_.placement(group);
      if (placement.frozen && kept(group) != kNoBuffer)
        throw program_fault(program_, "group {} is frozen, but has a gradient", group);
      if (!placement.frozen && !placement.shard.empty() && !is_complete(group))
        throw program_fault(program_, "the gradient of group {} is not complete", group);
    }
  }

 private:
  BufferId kept(int group) const { return program_.state.groups.at(group).gradient; }

  void require(const Action& action, bool holds, std::string_view fault) const {
    if (!holds) throw program_fault(program_, action, "{}", fault);
  }

  Sum& sum_of(const Action& action, Role role, Sum& otherwise) {
    const Binding* binding = program_.find(action, role, action.group);
    return binding != nullptr && program_.buffers[binding->buffer].role == Role::gradient
               ? sums_[binding->buffer]
               : otherwise;
  }

  bool covers_same(const Action& add) const {
    return add.bindings.size() == 2 && program_.part_of(add.bindings[0]) == program_.part_of(add.bindings[1]);
  }

  bool writes_shard(const Action& action) const {
    const Binding* target = action.find(Role::target);
    const Range shard = rank_plan_.placement(action.group).shard;
    return target == nullptr ? shard.empty()
                             : target->buffer == kept(action.group) && program_.part_of(*target) == shard;
  }

  void follow_transport(const Action& action) const {
    require(action,
            action.is_compressed() == rank_plan_.compresses(action.group, action.process_group.value()),
            "does not send the format that the plan has for it");
    const Binding* staging = action.find(Role::scratch);
    require(action,
            !action.is_compressed() || (staging != nullptr && staging->access == Access::write &&
                                        program_.bytes_of(*staging) >= rank_plan_.staging_bytes()),
            "lacks its staging memory");
  }

  void follow_unit(const Action& action) {
    for (const int group : rank_plan_.model().units.at(action.unit).groups) {
      if (!action.computes_gradient_of(rank_plan_.model().groups[group])) continue;
      const Binding* binding = program_.find(action, Role::gradient, group);
      require(action, binding != nullptr, "lacks a gradient");
      Sum& sum = sums_[binding->buffer];
      require(action, binding->access == Access::write ? sum.is_stale : sum.is_open(),
              sum.is_stale ? "must overwrite its gradient" : "must add to a gradient that is open");
      sum.is_stale = false;
      sum.own += mark_of(action.unit, action.micro_batch);
    }
  }

  bool holds_all_uses(int group, const Sum& sum) const {
    const Placement& placement = rank_plan_.placement(group);
    if (!placement.sharded()) return sum.own == expected_[group] && sum.scattered == 0;
    return sum.scattered == expected_[group] && sum.own == 0 && (sum.is_spent || placement.scatters_gradient);
  }

  bool is_complete(int group) const {
    const Placement& placement = rank_plan_.placement(group);
    const Sum& sum = sums_[kept(group)];
    const bool is_lent = placement.tie == Placement::Tie::lends &&
                         placement.shard.first < rank_plan_.own_tied_elements().count;
    return !sum.is_stale && holds_all_uses(group, sum) &&
           sum.sums_over_copies == (placement.has_copies ? 1 : 0) && sum.borrowers_sums == (is_lent ? 1 : 0);
  }

  const Program& program_;
  const RankPlan& rank_plan_;
  std::vector<Sum> sums_;           // by buffer
  std::vector<uint64_t> expected_;  // by group
};

}  // namespace

void verify_gradients(const Program& program, const RankPlan& rank_plan) {
  Ledger ledger(program, rank_plan);
  for (const Action& action : program.actions) ledger.follow(action);
  ledger.finish();
}

}  // namespace strata::inline parallel
