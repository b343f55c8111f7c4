#include <algorithm>

#include "parallel/cells.h"
#include "parallel/passes/passes.h"

namespace strata {
namespace {

// An action of one program on each stream, or -1.
struct PerStream : std::array<int, kStreamCount> {
  PerStream() { fill(-1); }
};

// The last actions of one program that touched each cell.
class Touches {
 public:
  explicit Touches(const Cells& cells) : cells_(cells), table_(cells.count()) {}

  void note(const Program& program, int index) {
    const Action& action = program.actions[index];
    const auto stream = static_cast<int>(action.stream);
    for (const Binding& binding : action.bindings) {
      for (Row& row : cells_.rows(table_, program.buffers[binding.buffer])) {
        row.any[stream] = index;
        if (binding.access != Access::read) row.write[stream] = index;
      }
    }
  }

  // The last noted action on each stream that must not overlap with `action`, which belongs to `program`.
  PerStream conflicts(const Program& program, const Action& action) const {
    PerStream last;
    for (const Binding& binding : action.bindings) {
      for (const Row& row : cells_.rows(table_, program.buffers[binding.buffer])) {
        const PerStream& others = binding.access == Access::read ? row.write : row.any;
        for (int stream = 0; stream < kStreamCount; ++stream)
          last[stream] = std::max(last[stream], others[stream]);
      }
    }
    // A stream keeps its own order, and what the host did is over before anything later is issued.
    last[static_cast<int>(action.stream)] = last[static_cast<int>(StreamKind::host)] = -1;
    return last;
  }

 private:
  struct Row {
    PerStream any, write;
  };

  const Cells& cells_;
  std::vector<Row> table_;
};

void add_waits_to(std::vector<Program>& programs, int current, const Cells& cells,
                  const std::vector<Touches>& whole) {
  Program& program = programs[current];
  Touches so_far(cells);

  // What each stream has waited for: in this run of the program, and in earlier runs of each program.
  std::array<PerStream, kStreamCount> in_this_run;
  std::vector<std::array<PerStream, kStreamCount>> in_earlier_runs(programs.size());

  for (int index = 0; index < static_cast<int>(program.actions.size()); ++index) {
    Action& action = program.actions[index];
    const auto own = static_cast<int>(action.stream);
    const auto wait = [&](int& waited, int other_program, int other_action) {
      if (other_action <= waited) return;
      waited = other_action;
      action.waits.push_back({other_program, other_action});
      programs[other_program].actions[other_action].signals = true;
    };

    const PerStream recent = so_far.conflicts(program, action);
    for (int stream = 0; stream < kStreamCount; ++stream)
      wait(in_this_run[own][stream], current, recent[stream]);

    // Waiting for a stream in this run covers all it did before. Otherwise any program may have come before.
    for (int other = 0; other < static_cast<int>(programs.size()); ++other) {
      const PerStream older = whole[other].conflicts(program, action);
      for (int stream = 0; stream < kStreamCount; ++stream) {
        if (in_this_run[own][stream] < 0) wait(in_earlier_runs[other][own][stream], other, older[stream]);
      }
    }
    so_far.note(program, index);
  }
}

}  // namespace

std::vector<Program> add_waits(std::vector<Program> programs) {
  const Cells cells(programs);
  std::vector<Touches> whole;
  for (const Program& program : programs) {
    whole.emplace_back(cells);
    for (int index = 0; index < static_cast<int>(program.actions.size()); ++index)
      whole.back().note(program, index);
  }
  for (int current = 0; current < static_cast<int>(programs.size()); ++current)
    add_waits_to(programs, current, cells, whole);
  return programs;
}

}  // namespace strata
