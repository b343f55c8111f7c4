#include <algorithm>
#include <deque>
#include <iterator>

#include "core/tensor.h"
#include "parallel/passes/pace.h"
#include "parallel/passes/passes.h"

namespace strata::inline parallel {
namespace {

// Hands out the ranges of an arena that has no end.
class FreeList {
 public:
  // Takes the smallest gap that is large enough. As an unsigned number, a shortfall is larger than any
  // surplus.
  int64_t take(int64_t bytes) {
    bytes = round_up(bytes, kArenaAlignmentBytes);
    const auto best = std::ranges::min_element(
        gaps_, {}, [&](const Range& gap) { return static_cast<uint64_t>(gap.count - bytes); });
    const int64_t offset = best->first;
    *best = {offset + bytes, best->count - bytes};
    if (best->empty()) gaps_.erase(best);
    return offset;
  }

  void give_back(int64_t offset, int64_t bytes) {
    const auto gap = gaps_.insert(std::ranges::lower_bound(gaps_, offset, {}, &Range::first),
                                  {offset, round_up(bytes, kArenaAlignmentBytes)});
    merge_with_next(gap);
    if (gap != gaps_.begin()) merge_with_next(std::prev(gap));
  }

 private:
  void merge_with_next(std::vector<Range>::iterator gap) {
    const auto next = std::next(gap);
    if (next == gaps_.end() || gap->end() != next->first) return;
    gap->count += next->count;
    gaps_.erase(next);
  }

  std::vector<Range> gaps_ = {{0, INT64_MAX}};  // in order
};

// The arenas, with the pools' slots at the same place in every program.
class Space {
 public:
  Space(Program& program, const Offload& offload) : slot_bytes_(offload.slot_bytes()) {
    for (const bool shared : {true, false}) {
      for (Buffer& buffer : program.buffers) {
        if (buffer.shared != shared) continue;
        buffer.offset =
            buffer.persistent && !buffer.is_chunked() ? arena_of(buffer.tier).take(buffer.bytes) : -1;
      }
    }
    for (int number = 0; number < kPoolCount; ++number) {
      Slots& pool = pools_[number];
      pool.bytes.count = offload.slots[number] * slot_bytes_;
      if (!pool.bytes.empty())
        pool.bytes.first = arena_of(tier_of(static_cast<Pool>(number))).take(pool.bytes.count);
      for (int slot = 0; slot < offload.slots[number]; ++slot)
        pool.free.push_back(pool.bytes.first + slot * slot_bytes_);
    }
    for (Buffer& buffer : program.buffers) {
      if (buffer.carry == Carry::none) continue;
      buffer.offset = pool_of(buffer)->bytes.first + buffer.slot * slot_bytes_;
      if (buffer.carry == Carry::in) std::erase(pool_of(buffer)->free, buffer.offset);
    }
  }

  // Takes the slot that has been free longest.
  void place(Buffer& buffer) {
    if (buffer.offset >= 0) return;
    Slots* pool = pool_of(buffer);
    if (pool == nullptr || pool->free.empty()) {
      buffer.offset = arena_of(buffer.tier).take(buffer.bytes);
    } else {
      buffer.offset = pool->free.front();
      pool->free.pop_front();
    }
  }

  void release(const Buffer& buffer) {
    if (Slots* pool = pool_of(buffer); pool != nullptr && pool->bytes.holds(buffer.offset))
      return pool->free.push_back(buffer.offset);
    arena_of(buffer.tier).give_back(buffer.offset, buffer.bytes);
  }

 private:
  struct Slots {
    Range bytes;
    std::deque<int64_t> free;
  };

  FreeList& arena_of(Tier tier) { return arenas_[static_cast<int>(tier)]; }
  Slots* pool_of(const Buffer& buffer) {
    return buffer.pool ? &pools_[static_cast<int>(*buffer.pool)] : nullptr;
  }

  int64_t slot_bytes_;
  std::array<FreeList, kTierCount> arenas_;
  std::array<Slots, kPoolCount> pools_;
};

// The actions [first, end) during which a buffer has its bytes.
struct Life {
  BufferId buffer = kNoBuffer;
  size_t first = 0, end = 0;
};

// A copy on the device has its bytes early and keeps them late, so that it travels while its neighbours
// compute: for a unit's visit if it is state, and for a few calls if it is an activation.
Life life_around(const Action& action, size_t index, const Binding& binding, const Buffer& buffer,
                 const Pace& pace) {
  Life life = {binding.buffer, index, index + 1};
  if (buffer.copy_of == kNoBuffer || buffer.tier != Tier::device || buffer.pool) return life;
  if (action.kind == ActionKind::load || action.kind == ActionKind::update) {
    life.first =
        buffer.is_state() ? pace.start_of_beat(pace.beat(index)) : pace.start_of_call(pace.call(index) - 2);
  } else if (action.kind == ActionKind::store) {
    life.end = buffer.is_state() ? pace.start_of_beat(pace.beat(index) + 2)
                                 : pace.start_of_call(pace.call(index) + 3);
  }
  return life;
}

// A wave pass's first micro-batch needs all its weights, and its last completes all its gradients. So they
// travel during the passes before and after.
void span_wave_pass(Life& life, const Action& call, const Buffer& buffer, const Pace& pace) {
  if (buffer.role == Role::weights) life.first = pace.start_of_visit(call.visit - 1);
  if (buffer.role == Role::gradient) life.end = pace.start_of_visit(call.visit + 2);
}

// Of the buffers that are not persistent, in the order of their first use.
std::vector<Life> find_lives(const Program& program, const RankPlan& rank_plan) {
  const Pace pace(program, rank_plan.plan());
  std::vector<Life> lives;
  std::vector<size_t> numbers(program.buffers.size(), SIZE_MAX), last_uses;
  for (size_t index = 0; index < program.actions.size(); ++index) {
    const Action& action = program.actions[index];
    for (const Binding& binding : action.bindings) {
      const Buffer& buffer = program.buffers[binding.buffer];
      if (buffer.persistent) continue;
      Life around = life_around(action, index, binding, buffer, pace);
      if (rank_plan.layout().rotates() && action.runs_unit()) span_wave_pass(around, action, buffer, pace);
      // Bytes that it shared with the call that it runs beside would make it wait for that.
      if (action.stream == StreamKind::side_compute)
        around.first =
            std::min(around.first, pace.start_of_call(pace.call(index) - (action.runs_unit() ? 1 : 0)));
      size_t& number = numbers[binding.buffer];
      if (number == SIZE_MAX) {
        number = lives.size();
        lives.push_back(around);
        last_uses.emplace_back();
      }
      lives[number].first = std::min(lives[number].first, around.first);
      lives[number].end = std::max(lives[number].end, around.end);
      last_uses[number] = index;
    }
  }

  // What is being sent or reduced stays for about one more visit of a unit, or that visit would have to wait.
  for (size_t number = 0; number < lives.size(); ++number) {
    if (!program.actions[last_uses[number]].process_group) continue;
    const int64_t last_call = pace.call(last_uses[number]) + 3 * int64_t{rank_plan.layout().wave};
    lives[number].end = std::max(lives[number].end, pace.start_of_call(last_call) + 1);
  }
  return lives;
}

}  // namespace

Program assign_buffers(Program program, const RankPlan& rank_plan) {
  Space space(program, rank_plan.plan().offload);
  std::vector<Life> starts = find_lives(program, rank_plan);
  std::vector<Life> ends = starts;
  std::ranges::stable_sort(starts, {}, &Life::first);
  std::ranges::stable_sort(ends, {}, &Life::end);
  auto ended = ends.begin();
  for (const Life& life : starts) {
    for (; ended->end <= life.first; ++ended) space.release(program.buffers[ended->buffer]);
    space.place(program.buffers[life.buffer]);
  }
  return program;
}

}  // namespace strata::inline parallel
