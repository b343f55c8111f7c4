#include <map>
#include <tuple>

#include "parallel/passes/passes.h"

namespace strata::inline parallel {
namespace {

// Each write makes a new buffer, and a read finds the newest. So what is recomputed dies after the forward
// pass that first wrote it, and nothing here needs to know the policy. What is read first comes from another
// stage.
class Binder {
 public:
  Binder(Program& program, const RankPlan& rank_plan) : program_(program), rank_plan_(rank_plan) {}

  void bind_all(Action& action) {
    const int unit = action.unit;
    const auto use = [&](Access access, Role role, Role content, int owner) {
      if (access == Access::write && !action.opens(rank_plan_.model().units[unit])) access = Access::update;
      const auto [entry, is_new] = newest_.try_emplace({content, owner, action.micro_batch});
      if (is_new || access == Access::write)
        entry->second = program_.add(describe(content, owner, action.micro_batch));
      bind(action, role, entry->second, access);
    };
    const auto own = [&](Access access, Role role) { use(access, role, role, unit); };

    const ActionKind kind = action.kind;
    const bool forward = kind == ActionKind::forward || kind == ActionKind::forward_backward;
    const bool backward = kind == ActionKind::backward_input || kind == ActionKind::backward_weights;
    if (kind != ActionKind::backward_weights) {
      if (unit > 0) use(Access::read, Role::input, Role::output, unit - 1);
      if (forward) own(Access::write, Role::output);
      own(forward || kind == ActionKind::recompute ? Access::write : Access::read, Role::kept);
    }
    own(backward ? Access::read : Access::write, Role::cheap);
    if (backward) own(Access::read, Role::d_output);
    if (kind == ActionKind::backward_input || kind == ActionKind::forward_backward) {
      use(Access::write, Role::d_input, Role::d_output, unit - 1);
      own(Access::write, Role::pending);
    }
    if (kind == ActionKind::backward_weights) own(Access::read, Role::pending);
    own(Access::write, Role::workspace);
    bind(action, Role::constants, program_.state.constants, Access::read);
    bind(action, Role::cache, program_.state.cache, Access::update);
  }

 private:
  Buffer describe(Role content, int unit, int micro_batch) const {
    const UnitCost& cost = rank_plan_.model().units[unit];
    Buffer buffer = {
        .role = content, .owner = unit, .micro_batch = micro_batch, .dtype = rank_plan_.plan().dtype};
    if (content == Role::kept) buffer.bytes = cost.kept_bytes;
    if (content == Role::cheap) buffer.bytes = cost.cheap_bytes;
    if (content == Role::pending) buffer.bytes = cost.pending_bytes;
    if (content == Role::workspace) buffer.bytes = cost.workspace_bytes;
    if (content == Role::output || content == Role::d_output) {
      buffer.bytes = cost.output_bytes;
      if (rank_plan_.layout().splits_sequence)
        buffer.origin = rank_plan_.tensor_index() * buffer.elements().count;
    }
    return buffer;
  }

  Program& program_;
  const RankPlan& rank_plan_;
  std::map<std::tuple<Role, int, int>, BufferId> newest_;  // by content, unit and micro-batch
};

}  // namespace

Program add_activations(Program program, const RankPlan& rank_plan) {
  Binder binder(program, rank_plan);
  for (Action& action : program.actions) {
    if (!action.is_idle()) binder.bind_all(action);
  }
  return program;
}

}  // namespace strata::inline parallel
