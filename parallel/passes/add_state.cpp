#include <optional>
#include <utility>

#include "parallel/passes/passes.h"

namespace strata {
namespace {

void declare_state(Program& program, const Plan& plan) {
  const auto declare = [&](Role role, int64_t bytes, int group = -1, Tier tier = Tier::device) {
    return program.add({.role = role, .tier = tier, .bytes = bytes, .owner = group, .persistent = true});
  };
  for (int group = 0; group < plan.group_count(); ++group) {
    const int64_t elements = plan.model.group_elements[group];
    const int64_t fp32_bytes = elements * size_of(DType::f32);
    State::Group buffers;
    buffers.weights = buffers.master = declare(Role::weights, elements * size_of(plan.dtype), group);
    if (plan.purpose == Purpose::train) {
      if (plan.dtype != DType::f32) buffers.master = declare(Role::master, fp32_bytes, group);
      buffers.first_moment = declare(Role::first_moment, fp32_bytes, group);
      buffers.second_moment = declare(Role::second_moment, fp32_bytes, group);
      buffers.gradient = declare(Role::gradient, fp32_bytes, group);
    }
    program.state.groups.push_back(buffers);
  }
  program.state.constants = declare(Role::constants, plan.model.constant_bytes);
  program.state.scratch = declare(Role::scratch, plan.scratch_bytes);
  program.state.transfer = declare(Role::transfer, plan.transfer_bytes, -1, Tier::host);
}

}  // namespace

Program add_state(Program program, const Plan& plan) {
  declare_state(program, plan);

  // A gradient's first use in a step overwrites it, which saves filling it with zeros. The two halves of that
  // backward pass write different parameters, so both overwrite.
  using Use = std::pair<int, int>;  // unit, micro-batch
  std::vector<std::optional<Use>> first_use(plan.group_count());
  for (Action& action : program.actions) {
    bind(action, Role::constants, program.state.constants, Access::read);
    for (const int group : plan.model.units[action.unit].groups) {
      bind(action, Role::weights, program.state.groups[group].weights, Access::read);
      if (!action.computes_gradients()) continue;
      const Use use = {action.unit, action.micro_batch};
      if (!first_use[group]) first_use[group] = use;
      bind(action, Role::gradient, program.state.groups[group].gradient,
           first_use[group] == use ? Access::write : Access::update);
    }
  }
  return program;
}

}  // namespace strata
