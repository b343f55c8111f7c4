#include <map>

#include "parallel/passes/insertions.h"
#include "parallel/passes/passes.h"

namespace strata::inline parallel {

Program add_batches(Program program, const RankPlan& rank_plan) {
  struct Copies {
    BufferId on_host = kNoBuffer, on_device = kNoBuffer;
  };
  std::map<int, Copies> batches;
  std::vector<std::pair<size_t, Action>> loads;
  Insertions insertions;
  size_t previous = 0;  // the action just after the first use of the micro-batch before

  for (size_t index = 0; index < program.actions.size(); ++index) {
    Action& action = program.actions[index];
    if (!action.runs_unit() || action.is_idle()) continue;
    const int number = action.micro_batch;
    Copies& batch = batches[number];
    if (batch.on_host == kNoBuffer) {
      const int64_t bytes = rank_plan.plan().batch_bytes;
      batch = {program.add({.role = Role::batch, .tier = Tier::host, .bytes = bytes, .micro_batch = number}),
               program.add({.role = Role::batch, .bytes = bytes, .micro_batch = number})};
      // All are staged at once, at 20 bytes a token, so the host never has to wait for a buffer within a
      // step.
      insertions.before(0, {.kind = ActionKind::stage,
                            .stream = StreamKind::host,
                            .micro_batch = number,
                            .bindings = {{Role::host_batch, batch.on_host, Access::write}}});
      loads.emplace_back(previous, Action{.kind = ActionKind::load,
                                          .stream = StreamKind::upload,
                                          .micro_batch = number,
                                          .bindings = {{Role::source, batch.on_host, Access::read},
                                                       {Role::target, batch.on_device, Access::write}}});
      previous = index + 1;
    }
    bind(action, Role::host_batch, batch.on_host, Access::read);
    bind(action, Role::batch, batch.on_device, Access::read);
  }
  for (auto& [index, load] : loads) insertions.before(index, std::move(load));
  return insertions.into(std::move(program));
}

}  // namespace strata::inline parallel
