#include <set>
#include <tuple>

#include "parallel/verifier/memory_intervals.h"
#include "parallel/verifier/verify.h"

namespace strata::inline parallel {
namespace {

void check_places(const Program& program, const Program& first, const Plan& plan) {
  for (size_t id = 0; id < program.buffers.size(); ++id) {
    const Buffer& buffer = program.buffers[id];
    if (buffer.is_chunked()) continue;
    if (buffer.offset < 0 || buffer.offset + buffer.bytes > plan.budget_bytes[static_cast<int>(buffer.tier)])
      throw program_fault(program, "{} lies outside the budget", to_text(buffer));
    if (buffer.persistent && (id >= first.buffers.size() || first.buffers[id].offset != buffer.offset))
      throw program_fault(program, "{} has another place in another program", to_text(buffer));
  }
}

using Carried = std::set<std::tuple<BufferId, int64_t, int64_t, int64_t>>;

Carried carried(const Program& program, Carry direction) {
  Carried all;
  for (const Buffer& buffer : program.buffers) {
    if (buffer.carry == direction) all.emplace(buffer.copy_of, buffer.origin, buffer.bytes, buffer.offset);
  }
  return all;
}

// A program that updates comes straight after one that trains.
void check_carried(const Program& program, const std::vector<Program>& programs) {
  const Carried expected = carried(program, Carry::in);
  for (const Program& before : programs) {
    if (!expected.empty() &&
        (!updates(program.kind) || (trains(before.kind) && carried(before, Carry::out) != expected)))
      throw program_fault(program, "the {} program does not leave what it expects", to_text(before.kind));
  }
}

// Follows which buffer's value each interval holds.
void check_contents(const Program& program, const MemoryIntervals& intervals) {
  std::vector<BufferId> holders(intervals.count(), kNoBuffer);
  std::vector<bool> filled(program.buffers.size());
  const auto fill = [&](BufferId id) {
    // A later part must not hide an overwritten one.
    if (filled[id] && program.buffers[id].copy_of != kNoBuffer) return;
    filled[id] = true;
    for (BufferId& holder : intervals.rows(holders, program.buffers[id])) holder = id;
  };
  const auto intact = [&](BufferId id) {
    const auto rows = intervals.rows(holders, program.buffers[id]);
    return std::all_of(rows.begin(), rows.end(), [id](BufferId holder) { return holder == id; });
  };

  const auto count = static_cast<BufferId>(program.buffers.size());
  const auto crosses = [&](BufferId id, Carry direction) {
    const Buffer& buffer = program.buffers[id];
    return !buffer.is_chunked() && (buffer.persistent || buffer.carry == direction);
  };
  for (BufferId id = 0; id < count; ++id) {
    if (crosses(id, Carry::in)) fill(id);
  }
  for (const Action& action : program.actions) {
    for (const Binding& binding : action.bindings) {
      if (program.buffers[binding.buffer].is_chunked())
        throw program_fault(program, action, "binds a buffer that has no memory");
      if (binding.access == Access::write) fill(binding.buffer);
    }
    // Checked after the writes, so that two buffers of one action cannot share bytes either.
    for (const Binding& binding : action.bindings) {
      if (intact(binding.buffer)) continue;
      throw program_fault(program, action, "uses {}, which is unwritten or overwritten",
                          to_text(program.buffers[binding.buffer]));
    }
  }
  for (BufferId id = 0; id < count; ++id) {
    if (crosses(id, Carry::out) && !intact(id))
      throw program_fault(program, "{} is overwritten", to_text(program.buffers[id]));
  }
}

}  // namespace

void verify_memory(const std::vector<Program>& programs, const Plan& plan) {
  const MemoryIntervals intervals(programs);
  for (const Program& program : programs) {
    check_places(program, programs.front(), plan);
    check_carried(program, programs);
    check_contents(program, intervals);
  }
}

}  // namespace strata::inline parallel
