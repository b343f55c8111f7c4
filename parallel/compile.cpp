#include "parallel/compile.h"

#include "parallel/passes/passes.h"

namespace strata {
namespace {

std::vector<ProgramKind> kinds_for(Purpose purpose) {
  if (purpose == Purpose::evaluate) return {ProgramKind::evaluate};
  if (purpose == Purpose::predict) return {ProgramKind::predict};
  return {ProgramKind::first_step, ProgramKind::steady_step, ProgramKind::drain, ProgramKind::evaluate};
}

std::vector<Program> lay_out(const Seat& seat) {
  const Schedule training = make_schedule(seat.plan(), true),
                 forward_only = make_schedule(seat.plan(), false);
  std::vector<Program> programs;
  for (const ProgramKind kind : kinds_for(seat.plan().purpose)) {
    const Schedule& schedule = trains(kind) ? training : forward_only;
    Program program = add_state({.kind = kind}, seat);
    program = order_compute(std::move(program), seat, schedule);
    program = add_recomputation(std::move(program), seat);
    program = add_activations(std::move(program), seat);
    program = add_stage_transfers(std::move(program), seat, schedule);
    program = add_weights(std::move(program), seat);
    program = add_gradients(std::move(program), seat);
    program = add_tied_transfers(std::move(program), seat);
    program = add_updates(std::move(program), seat);
    program = add_batches(std::move(program), seat);
    program = add_results(std::move(program), seat);
    program = assign_buffers(std::move(program), seat);
    programs.push_back(drop_idle_turns(std::move(program)));
  }
  return programs;
}

}  // namespace

std::vector<Program> compile(const Seat& seat) {
  return add_waits(lay_out(seat));
}

TierBytes memory_needed(const Seat& seat) {
  return arena_bytes(lay_out(seat));
}

}  // namespace strata
