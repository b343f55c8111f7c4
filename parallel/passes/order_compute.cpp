#include "parallel/passes/passes.h"

namespace strata::inline parallel {

Program order_compute(Program program, const RankPlan& rank_plan, const Schedule& schedule) {
  if (program.kind == ProgramKind::drain) return program;
  const Schedule::Stage& stage = schedule.stages[rank_plan.stage_number()];
  const int first_trained = rank_plan.model().first_trained_unit();
  for (const Task& task : stage.tasks) {
    const int micro_batch = stage.micro_batch_of(task.turn, rank_plan.replica());
    const auto run = [&](ActionKind kind, int unit) {
      const int pieces = kind == ActionKind::backward_weights ? 1 : rank_plan.model().units[unit].pieces;
      for (int call = 0; call < pieces; ++call) {
        program.actions.push_back({.kind = kind,
                                   .unit = unit,
                                   .micro_batch = micro_batch,
                                   .piece = kind == ActionKind::backward_input ? pieces - 1 - call : call,
                                   .visit = task.visit,
                                   .time = task.end_time});
      }
    };
    const auto fuses = [&](int unit) {
      return trains(program.kind) && rank_plan.model().units[unit].fuses_backward;
    };
    const auto [first, end] = rank_plan.layout().segments[task.segment];

    if (task.pass == Pass::forward) {
      for (int unit = first; unit < end; ++unit)
        run(fuses(unit) ? ActionKind::forward_backward : ActionKind::forward, unit);
      continue;
    }
    for (int unit = end - 1; unit >= std::max(first, first_trained); --unit) {
      if (fuses(unit)) continue;
      if (task.pass != Pass::backward_weights && unit > 0) run(ActionKind::backward_input, unit);
      if (task.pass != Pass::backward_input && rank_plan.model().has_weight_gradients(unit))
        run(ActionKind::backward_weights, unit);
    }
  }
  return program;
}

Program drop_idle_turns(Program program) {
  std::erase_if(program.actions, [](const Action& action) { return action.is_idle(); });
  return program;
}

}  // namespace strata::inline parallel
