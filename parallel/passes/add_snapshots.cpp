#include "parallel/passes/insertions.h"
#include "parallel/passes/passes.h"

namespace strata::inline parallel {

Program add_snapshots(Program program, const RankPlan& rank_plan) {
  if (!rank_plan.plan().takes_snapshots || !(trains(program.kind) || updates(program.kind))) return program;

  std::vector<size_t> settled(program.buffers.size());  // the index after each buffer's last write
  std::vector<bool> fenced(settled.size());  // the first fence must not wait for a snapshot; the second may
  for (size_t index = 0; index < program.actions.size(); ++index) {
    for (const Binding& binding : program.actions[index].bindings) {
      if (binding.access != Access::read && !fenced[binding.buffer]) settled[binding.buffer] = index + 1;
      if (program.actions[index].kind == ActionKind::fence) fenced[binding.buffer] = true;
    }
  }

  Insertions insertions;
  for (int group = 0; group < rank_plan.plan().group_count(); ++group) {
    const State::Group& state = program.state.groups[group];
    for (const BufferId id : state.saved()) {
      const Range homes = program.homes_of(id);
      for (auto home = static_cast<BufferId>(homes.first); home < homes.end(); ++home) {
        const Buffer& buffer = program.buffers[home];
        const Range part = overlap(buffer.elements(), rank_plan.placement(group).saved);
        if (part.empty()) continue;
        Action snapshot = {.kind = ActionKind::snapshot, .stream = StreamKind::snapshot, .group = group};
        // A chunk on NVMe is read whole.
        bind(snapshot, buffer.role, home, Access::read, buffer.tier == Tier::nvme ? buffer.elements() : part);
        insertions.before(settled[home], std::move(snapshot));
      }
    }
  }
  return insertions.into(std::move(program));
}

}  // namespace strata::inline parallel
