#include "parallel/cells.h"
#include "parallel/verifier/verify.h"

namespace strata {
namespace {

void check_places(const Program& program, const Program& first, const Plan& plan) {
  for (size_t id = 0; id < program.buffers.size(); ++id) {
    const Buffer& buffer = program.buffers[id];
    if (buffer.offset < 0 ||
        buffer.offset + buffer.bytes > plan.budget_bytes[static_cast<int>(buffer.tier)]) {
      throw program_fault(program, fmt::format("{} lies outside the budget", to_text(buffer)));
    }
    if (buffer.persistent && (id >= first.buffers.size() || first.buffers[id].offset != buffer.offset)) {
      throw program_fault(program, fmt::format("{} has another place in another program", to_text(buffer)));
    }
  }
}

// Follows which buffer's value each cell holds.
void check_contents(const Program& program, const Cells& cells) {
  std::vector<BufferId> holders(cells.count(), kNoBuffer);
  const auto fill = [&](BufferId id) {
    for (BufferId& holder : cells.rows(holders, program.buffers[id])) holder = id;
  };
  const auto intact = [&](BufferId id) {
    const auto rows = cells.rows(holders, program.buffers[id]);
    return std::all_of(rows.begin(), rows.end(), [id](BufferId holder) { return holder == id; });
  };

  const auto count = static_cast<BufferId>(program.buffers.size());
  for (BufferId id = 0; id < count; ++id) {
    if (program.buffers[id].persistent) fill(id);
  }
  for (const Action& action : program.actions) {
    for (const Binding& binding : action.bindings) {
      if (binding.access == Access::write) fill(binding.buffer);
    }
    // Checked after the writes, so that two buffers of one action cannot share bytes either.
    for (const Binding& binding : action.bindings) {
      if (intact(binding.buffer)) continue;
      throw program_fault(program, action,
                          fmt::format("uses {}, which is unwritten or overwritten",
                                      to_text(program.buffers[binding.buffer])));
    }
  }
  for (BufferId id = 0; id < count; ++id) {
    if (program.buffers[id].persistent && !intact(id)) {
      throw program_fault(program, fmt::format("{} is overwritten", to_text(program.buffers[id])));
    }
  }
}

}  // namespace

void verify_memory(const std::vector<Program>& programs, const Plan& plan) {
  const Cells cells(programs);
  for (const Program& program : programs) {
    check_places(program, programs.front(), plan);
    check_contents(program, cells);
  }
}

}  // namespace strata
