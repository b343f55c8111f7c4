#include <algorithm>

#include "parallel/passes/passes.h"

namespace strata::inline parallel {

Program add_overlap(Program program, const RankPlan& rank_plan) {
  // With expert parallelism, the side stream is the experts'.
  if (!rank_plan.overlaps() || rank_plan.stage().expert > 1) return program;
  // In a pipeline, the next task may have to wait for another stage.
  const bool crosses_tasks = rank_plan.layout().stage_count() == 1;
  for (size_t index = 0; index + 1 < program.actions.size(); ++index) {
    Action &weights = program.actions[index], &input = program.actions[index + 1];
    if (weights.kind != ActionKind::backward_weights || weights.unit == 0 ||
        input.kind != ActionKind::backward_input || (input.time != weights.time && !crosses_tasks))
      continue;
    weights.stream = StreamKind::side_compute;
    weights.time = input.time;
    // Of the calls for a block's pieces, the last has the collectives.
    const auto first = program.actions.begin() + static_cast<int64_t>(index);
    const int calls = input.piece + 1;
    std::rotate(first, first + 1, first + 1 + calls);
    index += calls;
  }
  return program;
}

}  // namespace strata::inline parallel
