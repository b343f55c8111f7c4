#include <algorithm>

#include "parallel/passes/chunks.h"
#include "parallel/passes/passes.h"

namespace strata::inline parallel {
namespace {

// No chunk crosses an end of the shard, so each update takes whole ones.
std::vector<Range> cut_state(Range range, const Placement& placement, int64_t most, int64_t granule) {
  const Range shard = placement.shard;
  std::vector<Range> parts;
  for (const Range region :
       {Range{0, shard.first}, shard, Range{shard.end(), placement.elements - shard.end()}}) {
    for (const Range part : cut_evenly(overlap(region, range), most, granule)) parts.push_back(part);
  }
  return parts;
}

State::Group declare_group(Program& program, const RankPlan& rank_plan, int group) {
  const Plan& plan = rank_plan.plan();
  const Placement& placement = rank_plan.placement(group);
  const GroupSpec& spec = rank_plan.model().groups[group].spec;
  const auto declare = [&](Role role, DType dtype, Range range, Tier home) {
    Buffer buffer = part_of_group(role, group, dtype, range);
    buffer.persistent = true;
    buffer.shared = role == Role::weights && placement.shares_weights;
    const BufferId id = program.add(buffer);
    if (id != kNoBuffer && home != Tier::device) {
      move_home(program, id, home, role == Role::gradient ? plan.offload.gradient_dtype : dtype,
                cut_state(range, placement, plan.offload.chunk_elements, granule_of(spec, plan.optimizer)));
    }
    return id;
  };

  const Offload::Homes homes = plan.offload.homes_of(group);
  State::Group buffers;
  const DType working = plan.dtype_of(group), master = plan.optimizer.master_dtype(working);
  buffers.weights = buffers.master = declare(Role::weights, working, placement.weights, homes.weights);
  if (plan.purpose != Purpose::train) return buffers;
  if (placement.updates() && !spec.counts_tokens) {
    if (master != working) buffers.master = declare(Role::master, master, placement.shard, homes.optimizer);
    for (const OptimizerState::Tensor& tensor : plan.optimizer.tensors)
      buffers.optimizer.push_back(
          declare(Role::optimizer, tensor.dtype_in(spec), placement.shard, homes.optimizer));
  }
  buffers.gradient = declare(Role::gradient, DType::f32, placement.gradient, homes.gradient);
  return buffers;
}

}  // namespace

Program add_state(Program program, const RankPlan& rank_plan) {
  const Plan& plan = rank_plan.plan();
  for (int group = 0; group < plan.group_count(); ++group)
    program.state.groups.push_back(declare_group(program, rank_plan, group));

  const bool uses_disk = std::ranges::count(program.buffers, Tier::nvme, &Buffer::tier) > 0;
  const auto declare = [&](Role role, int64_t bytes, Tier tier = Tier::device) {
    return program.add({.role = role, .tier = tier, .bytes = bytes, .persistent = true});
  };
  program.state.constants = declare(Role::constants, rank_plan.model().constant_bytes);
  int64_t cache_bytes = 0;
  for (const UnitCost& unit : rank_plan.model().units) cache_bytes += unit.cache_bytes;
  if (plan.purpose == Purpose::predict) program.state.cache = declare(Role::cache, cache_bytes);
  program.state.scratch = declare(Role::scratch, plan.scratch_bytes);
  program.state.staging = declare(Role::scratch, rank_plan.staging_bytes());
  program.state.transfer = declare(Role::transfer, plan.transfer_bytes, Tier::host);
  program.state.disk_cache =
      declare(Role::transfer, uses_disk ? 2 * plan.offload.slot_bytes() : 0, Tier::host);
  return program;
}

}  // namespace strata::inline parallel
