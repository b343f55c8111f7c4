#include "parallel/passes/passes.h"

namespace strata {

Program add_state(Program program, const Seat& seat) {
  const Plan& plan = seat.plan();
  for (int group = 0; group < plan.group_count(); ++group) {
    const Placement& placement = seat.placement(group);
    const auto declare = [&](Role role, DType dtype, Range range) {
      Buffer buffer = part_of_group(role, group, dtype, range);
      buffer.persistent = true;
      return program.add(buffer);
    };
    State::Group buffers;
    buffers.weights = buffers.master = declare(Role::weights, plan.dtype, placement.weights);
    if (plan.purpose == Purpose::train) {
      if (placement.updates()) {
        if (plan.dtype != DType::f32) buffers.master = declare(Role::master, DType::f32, placement.shard);
        buffers.first_moment = declare(Role::first_moment, DType::f32, placement.shard);
        buffers.second_moment = declare(Role::second_moment, DType::f32, placement.shard);
      }
      buffers.gradient = declare(Role::gradient, DType::f32, placement.gradient);
    }
    program.state.groups.push_back(buffers);
  }

  const auto declare = [&](Role role, int64_t bytes, Tier tier = Tier::device) {
    return program.add({.role = role, .tier = tier, .bytes = bytes, .persistent = true});
  };
  program.state.constants = declare(Role::constants, seat.model().constant_bytes);
  program.state.scratch = declare(Role::scratch, plan.scratch_bytes);
  program.state.transfer = declare(Role::transfer, plan.transfer_bytes, Tier::host);
  return program;
}

}  // namespace strata
