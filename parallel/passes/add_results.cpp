#include <utility>

#include "parallel/passes/passes.h"

namespace strata {
namespace {

// A result that actions add to. The first of them overwrites it.
class Total {
 public:
  Total(Role role, int64_t bytes) : role_(role), bytes_(bytes) {}

  void add_from(Action& action, Program& program) {
    const bool first = buffer_ == kNoBuffer;
    if (first) buffer_ = program.add({.role = role_, .bytes = bytes_});
    bind(action, role_, buffer_, first ? Access::write : Access::update);
  }

  void bring_to(Action& report, Program& program) const {
    if (buffer_ == kNoBuffer) return;
    const BufferId copy = program.add({.role = role_, .tier = Tier::host, .bytes = bytes_});
    program.actions.push_back(
        {.kind = ActionKind::store,
         .stream = StreamKind::download,
         .bindings = {{Role::source, buffer_, Access::read}, {Role::target, copy, Access::write}}});
    bind(report, role_, copy, Access::read);
  }

 private:
  Role role_;
  int64_t bytes_;
  BufferId buffer_ = kNoBuffer;
};

// For each group, the last action that writes its gradient, or -1.
std::vector<int> last_contributions(const Program& program, const Plan& plan) {
  std::vector<int> last(plan.group_count(), -1);
  for (size_t i = 0; i < program.actions.size(); ++i) {
    const Action& action = program.actions[i];
    if (!action.computes_gradients()) continue;
    for (const int group : plan.model.units[action.unit].groups) last[group] = static_cast<int>(i);
  }
  return last;
}

}  // namespace

Program add_results(Program program, const Plan& plan) {
  const std::vector<int> last = last_contributions(program, plan);
  Total answer = program.kind == ProgramKind::predict ? Total(Role::logits, plan.model.logit_bytes)
                                                      : Total(Role::loss, sizeof(double));
  Total square_norm(Role::square_norm, sizeof(double));

  std::vector<Action> earlier = std::exchange(program.actions, {});
  for (size_t i = 0; i < earlier.size(); ++i) {
    const int unit = earlier[i].unit;
    if (unit == plan.unit_count() - 1) answer.add_from(earlier[i], program);
    program.actions.push_back(std::move(earlier[i]));
    if (unit < 0) continue;
    for (const int group : plan.model.units[unit].groups) {
      if (last[group] != static_cast<int>(i)) continue;
      Action measure = {.kind = ActionKind::measure, .group = group};
      bind(measure, Role::gradient, program.state.groups[group].gradient, Access::read);
      square_norm.add_from(measure, program);
      program.actions.push_back(std::move(measure));
    }
  }

  Action report = {.kind = ActionKind::report, .stream = StreamKind::host};
  answer.bring_to(report, program);
  square_norm.bring_to(report, program);
  if (!report.bindings.empty()) program.actions.push_back(std::move(report));
  return program;
}

}  // namespace strata
