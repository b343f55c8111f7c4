#include "parallel/compile.h"

#include "parallel/passes/passes.h"

namespace strata {
namespace {

std::vector<ProgramKind> kinds_for(Purpose purpose) {
  if (purpose == Purpose::evaluate) return {ProgramKind::evaluate};
  if (purpose == Purpose::predict) return {ProgramKind::predict};
  return {ProgramKind::first_step, ProgramKind::steady_step, ProgramKind::drain, ProgramKind::evaluate};
}

std::vector<Program> lay_out(const Plan& plan) {
  std::vector<Program> programs;
  for (const ProgramKind kind : kinds_for(plan.purpose)) {
    Program program = order_compute(plan, kind);
    program = add_recomputation(std::move(program), plan);
    program = add_state(std::move(program), plan);
    program = add_activations(std::move(program), plan);
    program = add_batches(std::move(program), plan);
    program = add_updates(std::move(program), plan);
    program = add_results(std::move(program), plan);
    programs.push_back(assign_buffers(std::move(program)));
  }
  return programs;
}

}  // namespace

std::vector<Program> compile(const Plan& plan) {
  return add_waits(lay_out(plan));
}

TierBytes memory_needed(const Plan& plan) {
  return arena_bytes(lay_out(plan));
}

}  // namespace strata
