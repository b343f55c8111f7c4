#include <algorithm>

#include "offload/passes/passes.h"
#include "offload/passes/residency.h"
#include "parallel/passes/chunks.h"
#include "parallel/passes/insertions.h"
#include "parallel/passes/pace.h"

namespace strata::offload {
namespace {

constexpr int kNearBeats = 2;  // for state: as far as a gather or a measure is from its unit
constexpr int kNearCalls = 3;  // for activations: a shorter absence would free nothing

bool is_activation(const Buffer& buffer) {
  return buffer.role >= Role::output && buffer.role <= Role::pending;
}

class Mover {
 public:
  Mover(Program& program, const RankPlan& rank_plan)
      : program_(program), rank_plan_(rank_plan), pace_(program, rank_plan.plan()) {}

  // One that is never far from its next use just stays on the device.
  void spill(BufferId id, std::span<Use> uses) {
    const Buffer buffer = program_.buffers[id];
    const auto far = [&](const Use& a, const Use& b) { return !near(buffer, a, b); };
    if (std::adjacent_find(uses.begin(), uses.end(), far) == uses.end()) return;
    const Offload& offload = rank_plan_.plan().offload;
    move_home(program_, id, offload.activations_of(buffer.owner), buffer.dtype,
              cut_evenly(buffer.elements(), offload.slot_bytes() / size_of(buffer.dtype)));
    bring(id, uses);
  }

  void bring(BufferId id, std::span<Use> uses) {
    const Buffer buffer = program_.buffers[id];
    add_copies(id, uses);
    std::vector<std::vector<Use>> of_chunks(buffer.chunk_count);
    for (const Use& use : uses) {
      const BufferId first = chunk_of(buffer, use.part.first);
      const BufferId last = std::max(first, chunk_of(buffer, use.part.end() - 1));
      for (BufferId chunk = first; chunk <= last; ++chunk)
        of_chunks[chunk - buffer.first_chunk].push_back(use);
    }
    for (BufferId chunk = buffer.first_chunk; chunk < buffer.first_chunk + buffer.chunk_count; ++chunk) {
      const std::vector<Use>& own = of_chunks[chunk - buffer.first_chunk];
      const Range part = program_.buffers[chunk].elements();
      const bool lasts =
          buffer.persistent &&
          (buffer.role != Role::gradient || !overlap(part, rank_plan_.placement(buffer.owner).shard).empty());
      const Trips trips = plan_trips(program_.buffers[chunk], own, lasts);
      for (const Use* write : trips.saves) move(write->action + 1, write->copy, chunk, part);
      for (const Trips::Fetch& fetch : trips.fetches)
        move(place_of(buffer, fetch), chunk, fetch.before->copy, part);
      for (const Use& use : own) {
        if (use.copy == kNoBuffer && part.holds(use.part.first)) rebind(program_, use, chunk);
      }
    }
  }

  // The other way round: the host uses a chunk of something that lives on the device.
  void lend(BufferId id, const Use& use) {
    const Buffer buffer = program_.buffers[id];
    const BufferId copy = add_copy(program_, id, use.part, Tier::host, buffer.dtype, host_pool_of(buffer));
    if (use.access != Access::write) move(use.action, id, copy, use.part);
    if (use.access != Access::read) move(use.action + 1, copy, id, use.part);
    rebind(program_, use, copy);
  }

  bool is_on_host(const Use& use) const {
    const Action& action = program_.actions[use.action];
    return is_host_thread(action.stream) || action.kind == ActionKind::fence;
  }

  Program finish() { return insertions_.into(std::move(program_)); }

 private:
  struct Residency {
    Range hull;
    std::vector<Use*> uses;  // latest first
  };

  bool is_update(const Use& use) const { return program_.actions[use.action].kind == ActionKind::update; }

  bool near(const Buffer& buffer, const Use& earlier, const Use& later) const {
    const int beats = pace_.beat(later.action) - pace_.beat(earlier.action);
    if (buffer.is_state()) {
      const Action &first = program_.actions[earlier.action], &second = program_.actions[later.action];
      const bool may_stay = rank_plan_.plan().offload.holds_experts ||
                            !rank_plan_.model().groups[buffer.owner].spec.holds_experts();
      return beats <= kNearBeats ||
             (may_stay && first.runs_unit() && first.unit == second.unit && first.visit == second.visit);
    }
    const Action& next = program_.actions[later.action];
    if (next.kind == ActionKind::exchange && next.time == program_.actions[earlier.action].time) return true;
    const bool joins_units = buffer.role == Role::output || buffer.role == Role::d_output;
    const int near_calls = kNearCalls + (next.stream == StreamKind::side_compute ? 1 : 0);
    return (joins_units && beats <= 1) || pace_.call(later.action) - pace_.call(earlier.action) <= near_calls;
  }

  // Slots are taken in program order. So what the host has just written goes up at once, while it is still in
  // its slot, and other state a unit ahead, so that it does not queue behind that unit's stores.
  size_t place_of(const Buffer& buffer, const Trips::Fetch& fetch) const {
    const Use& use = *fetch.before;
    const size_t earliest = fetch.previous == nullptr ? 0 : fetch.previous->action + 1;
    if (fetch.previous != nullptr && is_on_host(*fetch.previous) && near(buffer, *fetch.previous, use))
      return earliest;
    if (!buffer.is_state() || is_update(use) || use.action == 0) return use.action;
    const int beat = pace_.beat(use.action) - (comes_early_in_beat(use.action) ? 1 : 0);
    return std::max(earliest, pace_.start_of_beat(beat) + 1);
  }

  // A gradient is first used in the midst of its unit's calls. If most of those come before, they hide its
  // fetch, and the plans with the least memory hold one gradient fewer.
  bool comes_early_in_beat(size_t action) const {
    const int beat = pace_.beat(action);
    const int first = pace_.call(pace_.start_of_beat(beat)),
              last = pace_.call(pace_.start_of_beat(beat + 1) - 1);
    return program_.actions[action].runs_unit() && 2 * (pace_.call(action) - first) <= last + 1 - first;
  }

  BufferId chunk_of(const Buffer& buffer, int64_t element) const {
    const auto first = program_.buffers.begin() + buffer.first_chunk;
    const auto ends_before = [&](const Buffer& chunk) { return chunk.elements().end() <= element; };
    return static_cast<BufferId>(std::partition_point(first, first + buffer.chunk_count - 1, ends_before) -
                                 program_.buffers.begin());
  }

  // The whole chunks that hold `part`.
  Range widen(const Buffer& buffer, Range part) const {
    const int64_t first = program_.buffers[chunk_of(buffer, part.first)].elements().first;
    return {first, program_.buffers[chunk_of(buffer, part.end() - 1)].elements().end() - first};
  }

  // From the last use back, so that the updates of chunks write straight into the copy that their unit then
  // reads.
  void add_copies(BufferId id, std::span<Use> uses) {
    const Buffer buffer = program_.buffers[id];
    std::vector<Residency> residencies;
    for (auto use = uses.rbegin(); use != uses.rend(); ++use) {
      if (is_on_host(*use)) continue;
      const Range part = buffer.is_state() ? widen(buffer, use->part) : buffer.elements();
      const bool is_last_steps = buffer.role == Role::gradient && is_update(*use);
      if (residencies.empty() || is_last_steps || overlap(part, residencies.back().hull).empty() ||
          !near(buffer, *use, *residencies.back().uses.back()))
        residencies.push_back({part});
      Range& hull = residencies.back().hull;
      const int64_t first = std::min(hull.first, part.first);
      hull = {first, std::max(hull.end(), part.end()) - first};
      residencies.back().uses.push_back(&*use);
    }

    for (const Residency& residency : residencies) {
      const BufferId copy = is_update(*residency.uses.front())
                                ? add_copy(program_, id, residency.hull, Tier::device,
                                           program_.buffers[buffer.first_chunk].dtype, Pool::device_update)
                                : add_copy(program_, id, residency.hull, Tier::device, buffer.dtype);
      for (Use* use : residency.uses) rebind(program_, *use, use->copy = copy);
    }
  }

  // A change of dtype happens on the device, so that the narrower one travels.
  void move(size_t index, BufferId source, BufferId target, Range part) {
    const Buffer &from = program_.buffers[source], &to = program_.buffers[target];
    if (from.dtype != to.dtype) {
      const BufferId narrow =
          add_copy(program_, source, part, Tier::device, (from.tier == Tier::device ? to : from).dtype);
      insertions_.before(index, between(source, narrow, part));
      source = narrow;
    }
    insertions_.before(index, between(source, target, part));
  }

  // The NVMe tier counts as the host's, until add_host_residency.
  Action between(BufferId source, BufferId target, Range part) const {
    ActionKind kind = ActionKind::convert;
    if (program_.buffers[target].tier != Tier::device) kind = ActionKind::store;
    if (program_.buffers[source].tier != Tier::device) kind = ActionKind::load;
    return move_action(program_, kind, source, target, part);
  }

  Program& program_;
  const RankPlan& rank_plan_;
  Pace pace_;
  Insertions insertions_;
};

}  // namespace

Program add_device_residency(Program program, const RankPlan& rank_plan) {
  const auto spills = [&](const Buffer& buffer) {
    return is_activation(buffer) && rank_plan.plan().offload.activations_of(buffer.owner) != Tier::device;
  };
  std::vector<std::vector<Use>> uses =
      find_uses(program, [&](const Buffer& buffer) { return buffer.is_state() || spills(buffer); });
  Mover mover(program, rank_plan);
  for (BufferId id = 0; id < std::ssize(uses); ++id) {
    if (program.buffers[id].is_chunked()) {
      mover.bring(id, uses[id]);
    } else if (spills(program.buffers[id])) {
      mover.spill(id, uses[id]);
    } else {
      for (const Use& use : uses[id]) {
        if (mover.is_on_host(use)) mover.lend(id, use);
      }
    }
  }
  return mover.finish();
}

}  // namespace strata::offload
