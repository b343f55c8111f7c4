#include <map>

#include "offload/passes/passes.h"
#include "parallel/passes/chunks.h"
#include "parallel/passes/insertions.h"

namespace strata::offload {
namespace {

// The chunks on NVMe that the updates need first, as many as there are slots.
std::vector<BufferId> first_needed(const Program& program, int slots) {
  std::vector<BufferId> chunks;
  for (const State::Group& group : program.state.groups) {
    std::vector<BufferId> own = group.saved();
    std::erase(own, group.weights);
    if (own.empty() || program.buffers[own.front()].tier != Tier::nvme) continue;
    for (int chunk = 0; chunk < program.buffers[own.front()].chunk_count; ++chunk) {
      for (const BufferId id : own) {
        if (std::ssize(chunks) < slots) chunks.push_back(program.buffers[id].first_chunk + chunk);
      }
    }
  }
  return chunks;
}

void carry(Buffer& copy, Carry direction, int slot) {
  copy.carry = direction;
  copy.slot = slot;
}

}  // namespace

Program add_prefetch(Program program, const RankPlan& rank_plan) {
  const std::vector<BufferId> chunks =
      first_needed(program, rank_plan.plan().offload.slots_of(Pool::optimizer));
  if (updates(program.kind)) {
    std::map<BufferId, int> slots;
    for (int slot = 0; slot < std::ssize(chunks); ++slot) slots[chunks[slot]] = slot;
    std::vector<Action> actions;
    for (Action& action : program.actions) {
      const auto entry = action.kind == ActionKind::read ? slots.extract(action.find(Role::source)->buffer)
                                                         : decltype(slots)::node_type();
      if (entry) {
        carry(program.buffers[action.find(Role::target)->buffer], Carry::in, entry.mapped());
      } else {
        actions.push_back(std::move(action));
      }
    }
    program.actions = std::move(actions);
  }
  if (!trains(program.kind)) return program;

  // The reads start once the slots' last writes are over, wherever they stand in the program.
  Insertions insertions;
  for (int slot = 0; slot < std::ssize(chunks); ++slot) {
    const Buffer chunk = program.buffers[chunks[slot]];
    const BufferId copy =
        add_copy(program, chunks[slot], chunk.elements(), Tier::host, chunk.dtype, Pool::optimizer);
    carry(program.buffers[copy], Carry::out, slot);
    insertions.before(program.actions.size() - 1,
                      move_action(program, ActionKind::read, chunks[slot], copy, chunk.elements()));
  }
  return insertions.into(std::move(program));
}

}  // namespace strata::offload
