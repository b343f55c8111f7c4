#include "parallel/passes/passes.h"

namespace strata {

Program order_compute(const Plan& plan, ProgramKind kind) {
  Program program = {.kind = kind};
  if (kind == ProgramKind::drain) return program;
  const bool trains = kind == ProgramKind::first_step || kind == ProgramKind::steady_step;

  for (int micro_batch = 0; micro_batch < plan.micro_batches; ++micro_batch) {
    const auto run = [&](ActionKind action, int unit) {
      program.actions.push_back({.kind = action, .unit = unit, .micro_batch = micro_batch});
    };
    for (int unit = 0; unit < plan.unit_count(); ++unit) {
      const bool fused = trains && plan.model.units[unit].fuses_backward;
      run(fused ? ActionKind::forward_backward : ActionKind::forward, unit);
    }
    for (int unit = plan.unit_count() - 1; trains && unit >= 0; --unit) {
      if (plan.model.units[unit].fuses_backward) continue;
      if (unit > 0) run(ActionKind::backward_input, unit);
      run(ActionKind::backward_weights, unit);
    }
  }
  return program;
}

}  // namespace strata
