#include "parallel/verifier/verify.h"

#include "parallel/scheduler.h"

namespace strata::inline parallel {
namespace {

Program with_originals(Program program) {
  for (Action& action : program.actions) {
    for (Binding& binding : action.bindings) {
      if (program.buffers[binding.buffer].copy_of == kNoBuffer) continue;
      binding.part = program.part_of(binding);
      binding.buffer = program.original(binding.buffer);
    }
  }
  return program;
}

}  // namespace

void verify(const std::vector<Program>& programs, const RankPlan& rank_plan) {
  verify_memory(programs, rank_plan.plan());
  verify_order(programs);
  for (const Program& with_copies : programs) {
    verify_copies(with_copies, rank_plan);
    verify_snapshots(with_copies, rank_plan);
    const Program program = with_originals(with_copies);
    verify_flow(program, rank_plan);
    scheduler_of(rank_plan.layout()).verify(with_copies, program, rank_plan);
    verify_results(program, rank_plan);
    verify_launches(program, rank_plan);
  }
}

}  // namespace strata::inline parallel
