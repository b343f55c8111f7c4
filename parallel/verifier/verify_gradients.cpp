#include <algorithm>
#include <map>
#include <tuple>

#include "parallel/verifier/verify.h"

namespace strata {
namespace {

// One group's life in one program.
class Ledger {
 public:
  Ledger(const Program& program, int group) : program_(program), group_(group) {}

  void note_update(const Action& action) {
    if (used_) throw program_fault(program_, action, "comes after the group's first use");
    ++updates_;
  }

  void note_measure() { ++measures_; }

  void note_use(const Action& action) {
    used_ = true;
    if (!action.computes_gradients()) return;
    if (measures_ > 0) throw program_fault(program_, action, "adds to a gradient whose norm is taken");
    if (parts_.empty()) first_use_ = {action.unit, action.micro_batch};
    const bool overwrites = first_use_ == std::pair(action.unit, action.micro_batch);
    const bool bound =
        std::any_of(action.bindings.begin(), action.bindings.end(), [&](const Binding& binding) {
          return binding.buffer == program_.state.groups[group_].gradient &&
                 binding.access == (overwrites ? Access::write : Access::update);
        });
    if (!bound) {
      throw program_fault(
          program_, action,
          fmt::format("must {} the gradient of group {}", overwrites ? "overwrite" : "add to", group_));
    }
    ++parts_[{action.unit, action.micro_batch, action.kind}];
  }

  void expect_part(int unit, int micro_batch, ActionKind kind) const {
    const auto found = parts_.find({unit, micro_batch, kind});
    const int count = found == parts_.end() ? 0 : found->second;
    if (count != 1) expect(count, 1, to_text(Action{.kind = kind, .unit = unit, .micro_batch = micro_batch}));
  }

  void expect_totals(int updates, int measures, size_t parts) const {
    expect(updates_, updates, "the update");
    expect(measures_, measures, "the norm");
    expect(static_cast<int>(parts_.size()), static_cast<int>(parts), "a backward pass");
  }

 private:
  void expect(int count, int wanted, std::string_view what) const {
    if (count == wanted) return;
    throw program_fault(program_,
                        fmt::format("{} reaches group {} {} times, not {}", what, group_, count, wanted));
  }

  const Program& program_;
  int group_;
  bool used_ = false;
  int updates_ = 0;
  int measures_ = 0;
  std::pair<int, int> first_use_;
  std::map<std::tuple<int, int, ActionKind>, int> parts_;  // by unit, micro-batch and kind
};

std::vector<ActionKind> backward_parts(const Plan& plan, int unit) {
  if (plan.model.units[unit].fuses_backward) return {ActionKind::forward_backward};
  if (unit == 0) return {ActionKind::backward_weights};
  return {ActionKind::backward_input, ActionKind::backward_weights};
}

}  // namespace

void verify_gradients(const Program& program, const Plan& plan) {
  std::vector<Ledger> ledgers;
  ledgers.reserve(plan.group_count());
  for (int group = 0; group < plan.group_count(); ++group) ledgers.emplace_back(program, group);
  for (const Action& action : program.actions) {
    if (action.kind == ActionKind::update) ledgers.at(action.group).note_update(action);
    if (action.kind == ActionKind::measure) ledgers.at(action.group).note_measure();
    if (!action.runs_unit()) continue;
    for (const int group : plan.model.units.at(action.unit).groups) ledgers[group].note_use(action);
  }

  const bool trains = program.kind == ProgramKind::first_step || program.kind == ProgramKind::steady_step;
  const bool updates = program.kind == ProgramKind::steady_step || program.kind == ProgramKind::drain;
  std::vector<size_t> parts(plan.group_count());
  for (int unit = 0; trains && unit < plan.unit_count(); ++unit) {
    for (const int group : plan.model.units[unit].groups) {
      for (const ActionKind kind : backward_parts(plan, unit)) {
        for (int micro_batch = 0; micro_batch < plan.micro_batches; ++micro_batch)
          ledgers[group].expect_part(unit, micro_batch, kind);
        parts[group] += plan.micro_batches;
      }
    }
  }
  for (int group = 0; group < plan.group_count(); ++group)
    ledgers[group].expect_totals(updates ? 1 : 0, trains ? 1 : 0, parts[group]);
}

}  // namespace strata
