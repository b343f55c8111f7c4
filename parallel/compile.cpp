#include "parallel/compile.h"

#include <algorithm>

#include "parallel/footprint.h"
#include "parallel/passes/passes.h"
#include "parallel/steady_step.h"

namespace strata {
namespace {

std::vector<ProgramKind> kinds_for(Purpose purpose) {
  if (purpose == Purpose::evaluate) return {ProgramKind::evaluate};
  if (purpose == Purpose::predict) return {ProgramKind::predict};
  return {ProgramKind::first_step, ProgramKind::steady_step, ProgramKind::drain, ProgramKind::evaluate};
}

Program connect_stages(Program program, const Seat& seat, const Schedule& schedule) {
  program = add_tied_delay(std::move(program), seat);
  program = add_recomputation(std::move(program), seat);
  program = add_activations(std::move(program), seat);
  program = add_stage_transfers(std::move(program), seat, schedule);
  program = add_weights(std::move(program), seat);
  program = add_gradients(std::move(program), seat);
  return add_tied_transfers(std::move(program), seat);
}

Program connect_slots(Program program, const Seat& seat, const Schedule& schedule) {
  program = add_recomputation(std::move(program), seat);
  program = add_activations(std::move(program), seat);
  program = add_slot_transfers(std::move(program), seat, schedule);
  program = add_weights(std::move(program), seat);
  program = add_owned_gradients(std::move(program), seat, schedule);
  return add_fences(std::move(program), seat, schedule);
}

std::vector<Program> lay_out(const Seat& seat, const std::vector<ProgramKind>& kinds) {
  const Schedule training = make_schedule(seat.plan(), true),
                 forward_only = make_schedule(seat.plan(), false);
  std::vector<Program> programs;
  for (const ProgramKind kind : kinds) {
    const Schedule& schedule = trains(kind) ? training : forward_only;
    Program program = add_state({.kind = kind}, seat);
    program = order_compute(std::move(program), seat, schedule);
    program = (seat.layout().rotates() ? connect_slots : connect_stages)(std::move(program), seat, schedule);
    program = add_updates(std::move(program), seat);
    program = add_batches(std::move(program), seat);
    program = add_results(std::move(program), seat);
    program = add_device_stays(std::move(program), seat);
    program = add_disk_stays(std::move(program));
    program = add_prefetch(std::move(program), seat);
    program = assign_buffers(std::move(program), seat);
    programs.push_back(drop_idle_turns(std::move(program)));
  }
  return programs;
}

std::vector<Program> lay_out(const Seat& seat) {
  return lay_out(seat, kinds_for(seat.plan().purpose));
}

}  // namespace

std::vector<Program> compile(const Seat& seat) {
  std::vector<Program> programs = lay_out(seat);
  for (Program& program : programs) program = add_snapshots(std::move(program), seat);
  return add_waits(std::move(programs));
}

Footprint footprint_of(const std::vector<Program>& programs, int rank) {
  constexpr size_t kBeyondAnAction = 256;  // its waits, its event, and the allocator's records
  size_t bytes = 0;
  for (const Program& program : programs) {
    bytes += program.buffers.size() * sizeof(Buffer);
    for (const Action& action : program.actions)
      bytes += sizeof(Action) + action.bindings.capacity() * sizeof(Binding) + kBeyondAnAction;
  }
  return {charged_bytes(programs, rank), static_cast<int64_t>(bytes)};
}

// One program at a time, which halves the memory that this takes.
Footprint footprint_of(const Seat& seat) {
  Footprint all;
  for (const ProgramKind kind : kinds_for(seat.plan().purpose)) {
    std::vector<Program> one = lay_out(seat, {kind});
    one.front() = add_snapshots(std::move(one.front()), seat);
    const Footprint own = footprint_of(one, seat.rank());
    for (int tier = 0; tier < kTierCount; ++tier)
      all.arenas[tier] = std::max(all.arenas[tier], own.arenas[tier]);
    all.listing_bytes += own.listing_bytes;
  }
  return all;
}

Program compile_steady_step(const Seat& seat) {
  return std::move(add_waits(lay_out(seat, {ProgramKind::steady_step})).front());
}

Footprint footprint_by_steady_step(const Seat& seat) {
  Footprint footprint = footprint_of(lay_out(seat, {ProgramKind::steady_step}), seat.rank());
  // The first step is about as long, and an evaluation and the drain together half that.
  footprint.listing_bytes = footprint.listing_bytes * 5 / 2;
  return footprint;
}

TierBytes state_bytes(const Seat& seat) {
  TierBytes bytes = {};
  for (const Buffer& buffer : add_state({}, seat).buffers) {
    if (buffer.is_state() && !buffer.is_chunked() && (!buffer.shared || seat.rank() == 0))
      bytes[static_cast<int>(buffer.tier)] += buffer.bytes;
  }
  return bytes;
}

TierBytes memory_needed(const Seat& seat) {
  return charged_bytes(lay_out(seat), seat.rank());
}

}  // namespace strata
