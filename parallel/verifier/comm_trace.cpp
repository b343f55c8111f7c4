#include <algorithm>
#include <initializer_list>

#include "core/random.h"
#include "parallel/verifier/verify.h"

namespace strata::inline parallel {
namespace {

uint64_t digest_of(std::initializer_list<int64_t> values, uint64_t digest = 0) {
  for (const int64_t value : values) digest = random_bits(digest, value);
  return digest;
}

uint64_t digest_of(const Buffer& buffer) {
  return digest_of(
      {static_cast<int>(buffer.role), static_cast<int>(buffer.dtype), buffer.owner, buffer.micro_batch});
}

uint64_t digest_of_fence(const Program& program, const Action& fence) {
  uint64_t digest = 0;
  for (const Binding& binding : fence.bindings) {
    const Buffer& buffer = program.buffers[binding.buffer];
    if (buffer.shared) digest = digest_of({buffer.owner, buffer.origin, buffer.offset, buffer.bytes}, digest);
  }
  return digest;
}

// Of the whole slab or total, and of how it is cut.
void describe_collective(CommEvent& event, const Program& program, const Action& action,
                         const RankPlan& rank_plan) {
  const Role whole = action.scatters() ? Role::source : Role::target;
  for (const Binding& binding : action.bindings) {
    if (binding.role != whole) continue;
    event.digest =
        digest_of({static_cast<int>(action.kind), action.group}, digest_of(program.buffers[binding.buffer]));
    event.elements = program.part_of(binding);
  }
  // The size of the staging memory decides the rounds.
  if (action.is_compressed())
    event.digest = digest_of({program.bytes_of(*action.find(Role::scratch))}, event.digest);
  if (action.sums_copies()) return;
  for (const int64_t size : rank_plan.placement(action.group).shards)
    event.digest = digest_of({size}, event.digest);
}

}  // namespace

CommTrace comm_trace_of(const std::vector<Program>& programs, const RankPlan& rank_plan) {
  CommTrace trace;
  for (const Program& program : programs) {
    for (int index = 0; index < std::ssize(program.actions); ++index) {
      const Action& action = program.actions[index];
      const auto add = [&](CommEvent::Kind kind, auto party) -> CommEvent& {
        return trace.emplace_back(
            CommEvent{kind, static_cast<int32_t>(party), static_cast<int32_t>(program.kind), index});
      };
      if (action.runs_unit()) {
        // All on one axis count as one. Expert-parallel replicas work on neighbouring micro-batches.
        const std::vector<Work>& calls = calls_of(rank_plan.model().units[action.unit].collectives, action);
        for (const Axis axis : {Axis::tensor, Axis::expert}) {
          if (std::ranges::count(calls, axis, &Work::axis) == 0) continue;
          const int together = axis == Axis::expert ? rank_plan.stage().expert : 1;
          uint64_t digest = digest_of(
              {static_cast<int>(action.kind), action.unit, action.piece, action.micro_batch / together});
          for (const Work& call : calls) {
            if (call.axis == axis)
              digest = digest_of({static_cast<int>(call.kind), static_cast<int64_t>(call.bytes)}, digest);
          }
          add(CommEvent::Kind::collective, process_group_of(axis)).digest = digest;
        }
      } else if (action.kind == ActionKind::measure) {
        add(CommEvent::Kind::measure, action.group).elements = program.part_of(action.bindings.at(0));
      } else if (action.kind == ActionKind::exchange) {
        const int64_t start = action.group < 0 ? 0 : rank_plan.own_tied_elements().first;
        for (const Binding& binding : action.bindings) {
          CommEvent& message = add(
              binding.role == Role::source ? CommEvent::Kind::send : CommEvent::Kind::receive, binding.peer);
          message.digest = digest_of(program.buffers[binding.buffer]);
          message.elements = program.part_of(binding).from(-start);
          message.subject = action.group;
        }
      } else if (action.kind == ActionKind::fence) {
        add(CommEvent::Kind::collective, action.process_group.value()).digest =
            digest_of_fence(program, action);
      } else if (action.process_group) {
        describe_collective(add(CommEvent::Kind::collective, *action.process_group), program, action,
                            rank_plan);
      }
    }
  }
  return trace;
}

}  // namespace strata::inline parallel
