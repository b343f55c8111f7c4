#include "parallel/passes/passes.h"

namespace strata {

Program add_batches(Program program, const Plan& plan) {
  if (program.actions.empty()) return program;

  // All are staged at once, at 16 bytes a token, so the host never has to wait for a buffer within a step.
  std::vector<Action> actions;
  std::vector<BufferId> on_host, on_device;
  for (int next = 0; next < plan.micro_batches; ++next) {
    on_host.push_back(program.add(
        {.role = Role::batch, .tier = Tier::host, .bytes = plan.batch_bytes, .micro_batch = next}));
    actions.push_back({.kind = ActionKind::stage,
                       .stream = StreamKind::host,
                       .micro_batch = next,
                       .bindings = {{Role::host_batch, on_host.back(), Access::write}}});
  }

  for (Action& action : program.actions) {
    const int wanted = action.micro_batch + (action.unit == plan.unit_count() - 1 ? 1 : 0);
    for (auto next = static_cast<int>(on_device.size()); next <= wanted && next < plan.micro_batches;
         ++next) {
      on_device.push_back(program.add({.role = Role::batch, .bytes = plan.batch_bytes, .micro_batch = next}));
      actions.push_back({.kind = ActionKind::load,
                         .stream = StreamKind::upload,
                         .micro_batch = next,
                         .bindings = {{Role::source, on_host[next], Access::read},
                                      {Role::target, on_device.back(), Access::write}}});
    }
    bind(action, Role::host_batch, on_host[action.micro_batch], Access::read);
    bind(action, Role::batch, on_device[action.micro_batch], Access::read);
    actions.push_back(std::move(action));
  }
  program.actions = std::move(actions);
  return program;
}

}  // namespace strata
