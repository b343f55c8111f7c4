#include <algorithm>
#include <climits>

#include "core/tensor.h"
#include "parallel/memory_intervals.h"
#include "parallel/passes/passes.h"

namespace strata::inline parallel {
namespace {

// An action of one program on each stream, or -1.
// Its size is a multiple of 4, so that `join` becomes vector instructions.
struct PerStream : std::array<int, round_up(kStreamCount, 4)> {
  PerStream() { fill(-1); }

  void join(const PerStream other) {
    for (size_t stream = 0; stream < size(); ++stream)
      (*this)[stream] = std::max((*this)[stream], other[stream]);
  }
};

// The last actions of one program that touched each interval.
class Touches {
 public:
  explicit Touches(const MemoryIntervals& intervals) : intervals_(intervals), table_(intervals.count()) {}

  void note(const Program& program, int index) {
    const Action& action = program.actions[index];
    const auto stream = static_cast<int>(action.stream);
    for (const Binding& binding : action.bindings) {
      for (Row& row : intervals_.rows(table_, program.buffers[binding.buffer], binding.part)) {
        row.any[stream] = index;
        if (binding.access != Access::read) row.write[stream] = index;
      }
    }
  }

  // The last noted action on each stream that must not overlap with `action`, which belongs to `program`.
  PerStream conflicts(const Program& program, const Action& action) const {
    PerStream last;
    for (const Binding& binding : action.bindings) {
      for (const Row& row : intervals_.rows(table_, program.buffers[binding.buffer], binding.part)) {
        last.join(binding.access == Access::read ? row.write : row.any);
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

  const MemoryIntervals& intervals_;
  std::vector<Row> table_;
};

// What a run of one program means for the runs after it.
struct Summary {
  Touches touches;
  PerStream settled;  // known to the host to be over when the program has been issued
};

void add_wait(std::vector<Program>& programs, Action& action, const ActionRef& other) {
  action.waits.push_back(other);
  programs[other.program].actions[other.action].signals = true;
}

Summary add_own_waits(std::vector<Program>& programs, int current, const MemoryIntervals& intervals) {
  Program& program = programs[current];
  Touches touches(intervals);
  std::array<PerStream, kStreamCount> known;  // what each stream knows to be over
  std::vector<PerStream> known_after(program.actions.size());

  for (int index = 0; index < static_cast<int>(program.actions.size()); ++index) {
    Action& action = program.actions[index];
    PerStream& own = known[static_cast<int>(action.stream)];
    PerStream conflicts = touches.conflicts(program, action);
    std::sort(conflicts.rbegin(), conflicts.rend());  // the latest may imply the others
    for (const int other : conflicts) {
      if (other < 0 || other <= own[static_cast<int>(program.actions[other].stream)]) continue;
      add_wait(programs, action, {current, other});
      own.join(known_after[other]);
    }
    own[static_cast<int>(action.stream)] = index;
    known_after[index] = own;
    touches.note(program, index);
  }
  return {std::move(touches), known[static_cast<int>(StreamKind::host)]};
}

// Any program may have come before this one, so an action waits for what any of them may leave running.
void add_waits_for_earlier_runs(std::vector<Program>& programs, int current, int earlier,
                                const Summary& summary) {
  std::array<PerStream, kStreamCount> known;
  known.fill(summary.settled);
  for (Action& action : programs[current].actions) {
    PerStream& own = known[static_cast<int>(action.stream)];
    // A wait for a stream in this run covers all that it did in earlier ones.
    for (const ActionRef& wait : action.waits) {
      const Action& other = programs[wait.program].actions[wait.action];
      if (wait.program == current && &other < &action) own[static_cast<int>(other.stream)] = INT_MAX;
    }
    const PerStream conflicts = summary.touches.conflicts(programs[current], action);
    for (int stream = 0; stream < kStreamCount; ++stream) {
      if (conflicts[stream] > own[stream]) add_wait(programs, action, {earlier, conflicts[stream]});
    }
    own.join(conflicts);
  }
}

}  // namespace

std::vector<Program> add_waits(std::vector<Program> programs) {
  const MemoryIntervals intervals(programs);
  const auto count = static_cast<int>(programs.size());
  std::vector<Summary> summaries;
  summaries.reserve(count);
  for (int current = 0; current < count; ++current)
    summaries.push_back(add_own_waits(programs, current, intervals));
  for (int current = 0; current < count; ++current) {
    for (int earlier = 0; earlier < count; ++earlier)
      add_waits_for_earlier_runs(programs, current, earlier, summaries[earlier]);
  }
  return programs;
}

}  // namespace strata::inline parallel
