#include <map>
#include <tuple>

#include "parallel/passes/timed_insertions.h"
#include "parallel/round_robin/rotation.h"
#include "parallel/round_robin/round_robin.h"

namespace strata::inline parallel {
namespace {

// Something that one segment writes for each micro-batch, and another reads.
struct Flow {
  Role content = Role::output;
  int unit = 0;
  int from = 0, to = 0;
  bool is_urgent = false;  // the next wave pass waits for it
};

std::vector<Flow> find_flows(const Plan& plan, const Rotation& rotation, bool trains) {
  const int first_trained = plan.models.front().first_trained_unit();
  std::vector<Flow> flows;
  for (int unit = 0; unit + 1 < plan.unit_count(); ++unit) {
    const int forward = rotation.forward_segment(unit), backward = rotation.backward_segment(unit);
    flows.push_back({Role::output, unit, forward, rotation.forward_segment(unit + 1), true});
    if (!trains || unit + 1 < first_trained) continue;
    flows.push_back({Role::output, unit, forward, rotation.backward_segment(unit + 1)});
    if (unit < first_trained) continue;
    flows.push_back({Role::d_output, unit, rotation.backward_segment(unit + 1), backward, true});
    if (plan.recompute[unit] != Recompute::full) flows.push_back({Role::kept, unit, forward, backward});
    if (plan.recompute[unit] == Recompute::none) flows.push_back({Role::cheap, unit, forward, backward});
  }
  return flows;
}

}  // namespace

// What a backward wave pass needs of the forward ones goes on another stream, so that it holds up no wave
// pass.
Program add_wave_transfers(Program program, const RankPlan& rank_plan, const Schedule& schedule) {
  std::map<std::tuple<Role, int, int>, BufferId> firsts;  // later ones are recomputed
  for (BufferId id = 0; id < std::ssize(program.buffers); ++id) {
    const Buffer& buffer = program.buffers[id];
    firsts.try_emplace({buffer.role, buffer.owner, buffer.micro_batch}, id);
  }

  const Rotation rotation(rank_plan.plan());
  TimedActions urgent, bulk;
  for (const Flow& flow : find_flows(rank_plan.plan(), rotation, trains(program.kind))) {
    for (int micro_batch = 0; micro_batch < rank_plan.plan().micro_batches; ++micro_batch) {
      const int from = rotation.rank_of(flow.from, micro_batch), to = rotation.rank_of(flow.to, micro_batch);
      const bool has_it = !flow.is_urgent && flow.content == Role::output &&
                          to == rotation.rank_of(rotation.forward_segment(flow.unit + 1), micro_batch);
      if (from == to || has_it || (from != rank_plan.rank() && to != rank_plan.rank())) continue;
      const auto found = firsts.find({flow.content, flow.unit, micro_batch});
      if (found == firsts.end()) continue;
      const int64_t time = rotation.end_time(schedule, flow.from, micro_batch);
      const bool sends = from == rank_plan.rank();
      bind_message(flow.is_urgent ? exchange_at(urgent, time, ProcessGroup::world)
                                  : exchange_at(bulk, time, ProcessGroup::shard),
                   found->second, program.buffers[found->second].elements(), sends ? to : from, sends);
    }
  }
  return insert_by_time(insert_by_time(std::move(program), std::move(urgent)), std::move(bulk));
}

}  // namespace strata::inline parallel
