#include <map>

#include "parallel/verifier/memory_intervals.h"
#include "parallel/verifier/verify.h"

namespace strata::inline parallel {
namespace {

// For each stream, how many of its actions are known to be over.
using Clock = std::array<int64_t, kStreamCount>;

void join(Clock& clock, const Clock& other) {
  for (int stream = 0; stream < kStreamCount; ++stream)
    clock[stream] = std::max(clock[stream], other[stream]);
}

// Issues programs as the executor does, with vector clocks in place of work. A wait binds to an action that
// was issued before it, so waits cannot form a cycle.
class Replay {
 public:
  Replay(const std::vector<Program>& programs, const MemoryIntervals& intervals)
      : programs_(programs), intervals_(intervals), table_(intervals.count()) {}

  void run(int number) {
    const Program& program = programs_[number];
    for (int index = 0; index < std::ssize(program.actions); ++index) {
      const Action& action = program.actions[index];
      const auto stream = static_cast<int>(action.stream);
      Clock& clock = clocks_[stream];
      join(clock, clocks_[static_cast<int>(StreamKind::host)]);
      for (const ActionRef& wait : action.waits) {
        if (!programs_.at(wait.program).actions.at(wait.action).signals)
          throw program_fault(program, action, "waits for an action that does not signal");
        join(clock, signals_[{wait.program, wait.action}]);
      }
      ++clock[stream];
      for (const Binding& binding : action.bindings) touch(program, action, binding);
      if (action.signals) signals_[{number, index}] = clock;
    }
  }

 private:
  // The last action of each stream that touched an interval.
  struct Row {
    Clock any = {}, write = {};
  };

  void touch(const Program& program, const Action& action, const Binding& binding) {
    const auto own = static_cast<int>(action.stream);
    const Clock& clock = clocks_[own];
    const Buffer& buffer = program.buffers[binding.buffer];
    for (Row& row : intervals_.rows(table_, buffer, buffer.bytes_of(binding.part))) {
      const Clock& needed = binding.access == Access::read ? row.write : row.any;
      for (int stream = 0; stream < kStreamCount; ++stream) {
        if (needed[stream] > clock[stream])
          throw program_fault(program, action, "races with another stream for {}", to_text(buffer));
      }
      row.any[own] = clock[own];
      if (binding.access != Access::read) row.write[own] = clock[own];
    }
  }

  const std::vector<Program>& programs_;
  const MemoryIntervals& intervals_;
  std::vector<Row> table_;
  std::array<Clock, kStreamCount> clocks_ = {};
  std::map<std::pair<int, int>, Clock> signals_;
};

}  // namespace

void verify_order(const std::vector<Program>& programs) {
  // Programs in between only add order, so pairs cover every sequence.
  const MemoryIntervals intervals(programs);
  for (int first = 0; first < std::ssize(programs); ++first) {
    Replay after_first(programs, intervals);
    after_first.run(first);
    for (int second = 0; second < std::ssize(programs); ++second) Replay(after_first).run(second);
  }
}

}  // namespace strata::inline parallel
