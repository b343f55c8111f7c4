#include <map>

#include "parallel/verifier/verify.h"

namespace strata::inline parallel {

void verify_snapshots(const Program& program, const RankPlan& rank_plan) {
  std::map<BufferId, std::vector<Range>> taken;  // by original
  std::vector<bool> is_taken(program.buffers.size());
  for (const Action& action : program.actions) {
    for (const Binding& binding : action.bindings) {
      const Buffer& buffer = program.buffers[binding.buffer];
      if (binding.access != Access::read && action.kind != ActionKind::fence && is_taken[binding.buffer])
        throw program_fault(program, action, "changes {} after its snapshot", to_text(buffer));
      if (action.kind != ActionKind::snapshot) continue;
      if (!buffer.persistent || !buffer.is_state() || binding.access != Access::read)
        throw program_fault(program, action, "does not read state at its home");
      is_taken[binding.buffer] = true;
      taken[program.original(binding.buffer)].push_back(
          overlap(program.part_of(binding), rank_plan.placement(buffer.owner).saved));
    }
  }

  const bool takes = rank_plan.plan().takes_snapshots && (trains(program.kind) || updates(program.kind));
  for (int group = 0; takes && group < rank_plan.plan().group_count(); ++group) {
    const State::Group& state = program.state.groups[group];
    const Range saved = rank_plan.placement(group).saved;
    if (saved.empty()) continue;
    for (const BufferId id : state.saved()) {
      if (!tile(taken[id], saved))
        throw program_fault(program, "the snapshots do not take {} once", to_text(program.buffers[id]));
      taken.erase(id);
    }
  }
  if (!taken.empty())
    throw program_fault(program, "a snapshot takes {}", to_text(program.buffers[taken.begin()->first]));
}

}  // namespace strata::inline parallel
