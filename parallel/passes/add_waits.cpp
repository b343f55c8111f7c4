#include <algorithm>
#include <climits>
#include <map>

#include "core/tensor.h"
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

// The last actions of one program that touched each byte. An action that writes comes after all that touched
// its bytes before, so those can be forgotten, and its bytes become one span.
class Touches {
 public:
  Touches() {
    for (Spans& spans : tiers_) spans[0];
  }

  void note(const Program& program, int index) {
    const Action& action = program.actions[index];
    const auto stream = static_cast<int>(action.stream);
    for (const Binding& binding : action.bindings) {
      const Buffer& buffer = program.buffers[binding.buffer];
      const Range bytes = buffer.bytes_of(binding.part);
      if (bytes.empty()) continue;
      Spans& spans = tiers_[static_cast<int>(buffer.tier)];
      const auto end = cut(spans, bytes.end()), first = cut(spans, bytes.first);
      if (binding.access != Access::read) {
        spans.erase(std::next(first), end);
        first->second = {};
        first->second.write[stream] = index;
      }
      for (auto span = first; span != end; ++span) span->second.any[stream] = index;
    }
  }

  // The last noted action on each stream that must not overlap with `action`, which belongs to `program`.
  PerStream conflicts(const Program& program, const Action& action) const {
    PerStream last;
    for (const Binding& binding : action.bindings) {
      const Buffer& buffer = program.buffers[binding.buffer];
      const Range bytes = buffer.bytes_of(binding.part);
      if (bytes.empty()) continue;
      const Spans& spans = tiers_[static_cast<int>(buffer.tier)];
      for (auto span = std::prev(spans.upper_bound(bytes.first));
           span != spans.end() && span->first < bytes.end(); ++span)
        last.join(binding.access == Access::read ? span->second.write : span->second.any);
    }
    // A stream keeps its own order, and what the host did is over before anything later is issued.
    last[static_cast<int>(action.stream)] = last[static_cast<int>(StreamKind::host)] = -1;
    return last;
  }

 private:
  struct Span {
    PerStream any, write;
  };
  using Spans = std::map<int64_t, Span>;  // by their first byte; each ends where the next starts

  // Gives the span that starts at `offset`.
  static Spans::iterator cut(Spans& spans, int64_t offset) {
    const auto next = spans.upper_bound(offset), holder = std::prev(next);
    return holder->first == offset ? holder : spans.emplace_hint(next, offset, holder->second);
  }

  std::array<Spans, kTierCount> tiers_;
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

Summary add_own_waits(std::vector<Program>& programs, int current) {
  Program& program = programs[current];
  Touches touches;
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
  const auto count = static_cast<int>(programs.size());
  std::vector<Summary> summaries;
  summaries.reserve(count);
  for (int current = 0; current < count; ++current) summaries.push_back(add_own_waits(programs, current));
  for (int current = 0; current < count; ++current) {
    for (int earlier = 0; earlier < count; ++earlier)
      add_waits_for_earlier_runs(programs, current, earlier, summaries[earlier]);
  }
  return programs;
}

}  // namespace strata::inline parallel
