#include "offload/passes/passes.h"
#include "offload/passes/residency.h"
#include "parallel/passes/chunks.h"
#include "parallel/passes/insertions.h"

namespace strata::offload {
namespace {

constexpr size_t kNearActions = 8;  // the moves around one update

}  // namespace

Program add_host_residency(Program program) {
  std::vector<std::vector<Use>> all_uses =
      find_uses(program, [](const Buffer& buffer) { return buffer.tier == Tier::nvme; });
  Insertions insertions;
  for (BufferId id = 0; id < std::ssize(all_uses); ++id) {
    std::vector<Use>& uses = all_uses[id];
    if (uses.empty()) continue;
    const Buffer chunk = program.buffers[id];
    for (size_t i = 0; i < uses.size(); ++i) {
      const bool is_near = chunk.is_state() && i > 0 && uses[i].action - uses[i - 1].action <= kNearActions;
      uses[i].copy =
          is_near ? uses[i - 1].copy
                  : add_copy(program, id, chunk.elements(), Tier::host, chunk.dtype, host_pool_of(chunk));
      rebind(program, uses[i], uses[i].copy);
    }
    const Trips trips = plan_trips(chunk, uses, chunk.persistent);
    for (const Use* write : trips.saves)
      insertions.after(write->action,
                       move_action(program, ActionKind::write, write->copy, id, chunk.elements()));
    for (const auto& [use, previous] : trips.fetches)
      insertions.before(use->action, move_action(program, ActionKind::read, id, use->copy, chunk.elements()));
  }
  return insertions.into(std::move(program));
}

}  // namespace strata::offload
