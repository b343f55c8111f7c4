#include <map>
#include <tuple>

#include "parallel/passes/passes.h"

namespace strata {
namespace {

// Each write makes a new buffer, and a read finds the newest. So what is recomputed dies after the forward
// pass that first wrote it, and nothing here needs to know the policy.
class Binder {
 public:
  Binder(Program& program, const Plan& plan) : program_(program), plan_(plan) {}

  void bind_all(Action& action) {
    const int unit = action.unit;
    const UnitCost& cost = plan_.model.units[unit];
    const auto writes = [&](Role role, Role content, int owner, int64_t bytes) {
      const BufferId buffer =
          program_.add({.role = content, .bytes = bytes, .owner = owner, .micro_batch = action.micro_batch});
      newest_[{content, owner, action.micro_batch}] = buffer;
      bind(action, role, buffer, Access::write);
    };
    const auto reads = [&](Role role, Role content, int owner) {
      const auto found = newest_.find({content, owner, action.micro_batch});
      if (found != newest_.end()) bind(action, role, found->second, Access::read);
    };

    const ActionKind kind = action.kind;
    const bool forward = kind == ActionKind::forward || kind == ActionKind::forward_backward;
    const bool backward = kind == ActionKind::backward_input || kind == ActionKind::backward_weights;
    reads(Role::input, Role::output, unit - 1);
    if (forward) writes(Role::output, Role::output, unit, cost.output_bytes);

    if (forward || kind == ActionKind::recompute) {
      writes(Role::kept, Role::kept, unit, cost.kept_bytes);
    } else {
      reads(Role::kept, Role::kept, unit);
    }
    if (backward) {
      reads(Role::cheap, Role::cheap, unit);
      reads(Role::d_output, Role::d_output, unit);
    } else {
      writes(Role::cheap, Role::cheap, unit, cost.cheap_bytes);
    }

    if (kind == ActionKind::backward_input || kind == ActionKind::forward_backward) {
      writes(Role::d_input, Role::d_output, unit - 1,
             unit > 0 ? plan_.model.units[unit - 1].output_bytes : 0);
      writes(Role::pending, Role::pending, unit, cost.pending_bytes);
    }
    if (kind == ActionKind::backward_weights) reads(Role::pending, Role::pending, unit);
    writes(Role::workspace, Role::workspace, unit, cost.workspace_bytes);
  }

 private:
  Program& program_;
  const Plan& plan_;
  std::map<std::tuple<Role, int, int>, BufferId> newest_;  // by content, unit and micro-batch
};

}  // namespace

Program add_activations(Program program, const Plan& plan) {
  Binder binder(program, plan);
  for (Action& action : program.actions) binder.bind_all(action);
  return program;
}

}  // namespace strata
