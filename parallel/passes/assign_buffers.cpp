#include <deque>
#include <iterator>
#include <map>

#include "core/tensor.h"
#include "parallel/passes/passes.h"

namespace strata {
namespace {

// Hands out the ranges of an arena that has no end.
class FreeList {
 public:
  // Takes the smallest gap that is large enough.
  int64_t take(int64_t bytes) {
    bytes = round_up(bytes, kArenaAlignmentBytes);
    auto best = gaps_.end();
    for (auto gap = gaps_.begin(); gap != gaps_.end(); ++gap) {
      if (gap->second >= bytes && (best == gaps_.end() || gap->second < best->second)) best = gap;
    }
    const auto [offset, size] = *best;
    gaps_.erase(best);
    if (size > bytes) gaps_.emplace(offset + bytes, size - bytes);
    return offset;
  }

  void give_back(int64_t offset, int64_t bytes) {
    const auto gap = gaps_.emplace(offset, round_up(bytes, kArenaAlignmentBytes)).first;
    merge_with_next(gap);
    if (gap != gaps_.begin()) merge_with_next(std::prev(gap));
  }

 private:
  void merge_with_next(std::map<int64_t, int64_t>::iterator gap) {
    const auto next = std::next(gap);
    if (next == gaps_.end() || gap->first + gap->second != next->first) return;
    gap->second += next->second;
    gaps_.erase(next);
  }

  std::map<int64_t, int64_t> gaps_ = {{0, INT64_MAX}};  // offset -> bytes
};

}  // namespace

Program assign_buffers(Program program, const Seat& seat) {
  std::array<FreeList, kTierCount> arenas;
  const auto arena_of = [&](const Buffer& buffer) -> FreeList& {
    return arenas[static_cast<int>(buffer.tier)];
  };
  for (Buffer& buffer : program.buffers)
    buffer.offset = buffer.persistent ? arena_of(buffer).take(buffer.bytes) : -1;

  std::vector<int> uses_left(program.buffers.size());
  for (const Action& action : program.actions) {
    for (const Binding& binding : action.bindings) ++uses_left[binding.buffer];
  }

  // What is being sent or reduced stays for about one more visit of a unit, or that visit would have to wait.
  const int64_t linger_actions = 3 * int64_t{seat.layout().wave};
  std::deque<std::pair<int64_t, const Buffer*>> lingering;  // until this many actions of units have passed
  int64_t unit_actions = 0;
  const auto release = [&](const Buffer& buffer) { arena_of(buffer).give_back(buffer.offset, buffer.bytes); };
  for (const Action& action : program.actions) {
    for (const Binding& binding : action.bindings) {
      Buffer& buffer = program.buffers[binding.buffer];
      if (buffer.offset < 0) buffer.offset = arena_of(buffer).take(buffer.bytes);
    }
    for (const Binding& binding : action.bindings) {
      const Buffer& buffer = program.buffers[binding.buffer];
      if (--uses_left[binding.buffer] > 0 || buffer.persistent) continue;
      if (action.team) {
        lingering.emplace_back(unit_actions + linger_actions, &buffer);
      } else {
        release(buffer);
      }
    }
    if (action.runs_unit()) ++unit_actions;
    for (; !lingering.empty() && lingering.front().first <= unit_actions; lingering.pop_front())
      release(*lingering.front().second);
  }
  return program;
}

}  // namespace strata
