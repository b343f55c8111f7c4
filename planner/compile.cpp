#include "planner/compile.h"

#include "offload/passes/passes.h"
#include "parallel/passes/passes.h"
#include "parallel/scheduler.h"

namespace strata::planner {

std::vector<ProgramKind> kinds_for(Purpose purpose) {
  if (purpose == Purpose::evaluate) return {ProgramKind::evaluate};
  if (purpose == Purpose::predict) return {ProgramKind::predict};
  return {ProgramKind::first_step, ProgramKind::steady_step, ProgramKind::drain, ProgramKind::evaluate};
}

Program lay_out_communication(const RankPlan& rank_plan, ProgramKind kind) {
  const Scheduler& scheduler = scheduler_of(rank_plan.layout());
  const Schedule schedule = scheduler.schedule(rank_plan.plan(), trains(kind));
  Program program = add_state({.kind = kind}, rank_plan);
  program = order_compute(std::move(program), rank_plan, schedule);
  program = add_tied_delay(std::move(program), rank_plan);
  program = add_overlap(std::move(program), rank_plan);
  program = add_recomputation(std::move(program), rank_plan);
  program = add_activations(std::move(program), rank_plan);
  program = scheduler.add_transfers(std::move(program), rank_plan, schedule);
  program = add_weights(std::move(program), rank_plan);
  program = scheduler.add_reductions(std::move(program), rank_plan, schedule);
  return add_compression(std::move(program), rank_plan);
}

Program lay_out(const RankPlan& rank_plan, ProgramKind kind) {
  Program program = lay_out_communication(rank_plan, kind);
  program = add_updates(std::move(program), rank_plan);
  program = add_batches(std::move(program), rank_plan);
  program = add_results(std::move(program), rank_plan);
  program = offload::add_device_residency(std::move(program), rank_plan);
  program = offload::add_host_residency(std::move(program));
  program = offload::add_prefetch(std::move(program), rank_plan);
  program = assign_buffers(std::move(program), rank_plan);
  return drop_idle_turns(std::move(program));
}

std::vector<Program> compile(const RankPlan& rank_plan) {
  std::vector<Program> programs;
  for (const ProgramKind kind : kinds_for(rank_plan.plan().purpose))
    programs.push_back(add_snapshots(lay_out(rank_plan, kind), rank_plan));
  return add_waits(std::move(programs));
}

Program compile_steady_step(const RankPlan& rank_plan) {
  std::vector<Program> programs;
  programs.push_back(lay_out(rank_plan, ProgramKind::steady_step));
  return std::move(add_waits(std::move(programs)).front());
}

}  // namespace strata::planner
