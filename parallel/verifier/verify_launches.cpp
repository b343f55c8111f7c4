#include "parallel/verifier/verify.h"

namespace strata::inline parallel {

void verify_launches(const Program& program, const RankPlan& rank_plan) {
  if (!rank_plan.overlaps()) return;
  const Action* reduction = nullptr;  // the last since a unit's call
  const Action* queued = nullptr;     // a gather that cannot start until that has ended
  for (const Action& action : program.actions) {
    if (action.scatters()) reduction = &action;
    if (action.kind == ActionKind::gather && reduction != nullptr && action.stream == reduction->stream)
      queued = &action;
    if (!action.runs_unit()) continue;
    if (queued != nullptr && action.kind != ActionKind::backward_weights)
      throw program_fault(program, action, "waits for a reduce-scatter, behind {}", to_text(*queued));
    reduction = queued = nullptr;
  }
}

}  // namespace strata::inline parallel
