#include <algorithm>
#include <utility>

#include "parallel/passes/timed_insertions.h"
#include "parallel/round_robin/rotation.h"
#include "parallel/round_robin/round_robin.h"

namespace strata::inline parallel {
namespace {

// As an update, so that all else that the rank does with them comes before or after.
void bind_chunks(Action& fence, const Program& program, BufferId weights) {
  const Buffer& buffer = program.buffers[weights];
  for (int chunk = 0; chunk < buffer.chunk_count; ++chunk)
    bind(fence, Role::weights, weights, Access::update,
         program.buffers[buffer.first_chunk + chunk].elements());
}

}  // namespace

// A fence blocks until its groups are updated, so place it late. But the weights can be prefetched only after
// it, so place it early enough for that: halfway through the previous task of the first rank that needs them.
Program add_fences(Program program, const RankPlan& rank_plan, const Schedule& schedule) {
  const Layout& layout = rank_plan.layout();
  if (program.kind == ProgramKind::drain || layout.rank_count() == 1) return program;
  const Rotation rotation(rank_plan.plan());
  const BufferId token =
      program.add({.role = Role::workspace, .bytes = size_of(DType::i32), .dtype = DType::i32});
  const auto fence = [&] {
    Action action = collective_action(ActionKind::fence, ProcessGroup::shard);
    bind(action, Role::target, token, Access::write);
    return action;
  };

  TimedActions fences;
  Action last = fence();
  std::vector<bool> opened(rank_plan.plan().group_count());
  int64_t time = 0;
  for (int segment = 0; !rotation.goes_backward(segment); ++segment) {
    if (const int before = segment - layout.stage_count(); before >= 0) {
      const int middle = (std::min(layout.wave, rank_plan.plan().micro_batches) - 1) / 2;
      time = std::max(time, rotation.end_time(schedule, before, middle) - 1);
    } else if (segment > 0) {
      time = rotation.end_time(schedule, segment - 1, 0) - 1;
    }
    Action opening = fence();
    for (int unit = layout.segments[segment].first_unit; unit < layout.segments[segment].end_unit; ++unit) {
      for (const int group : rank_plan.model().units[unit].groups) {
        if (opened[group]) continue;
        opened[group] = true;
        bind_chunks(opening, program, program.state.groups[group].weights);
        bind_chunks(last, program, program.state.groups[group].weights);
      }
    }
    fences.emplace(time, std::move(opening));
  }
  fences.emplace(INT64_MAX, std::move(last));
  return insert_by_time(std::move(program), std::move(fences));
}

}  // namespace strata::inline parallel
