#include <map>

#include "parallel/passes/passes.h"
#include "parallel/passes/timed_insertions.h"

namespace strata::inline parallel {
namespace {

// Which elements of a [tokens, width] matrix go from a rank of one replica to a rank of another, given their
// tensor degrees and indices.
Range passed(int64_t elements, bool splits_sequence, std::pair<int, int> from, std::pair<int, int> to) {
  if (splits_sequence)
    return overlap(part_of(elements, from.first, from.second), part_of(elements, to.first, to.second));
  return {0, to.second % from.first == from.second ? elements : 0};
}

// Binds a message for each rank of the other replica that has some of the buffer to give or take.
void add_messages(Action& exchange, const RankPlan& rank_plan, BufferId id, const Buffer& buffer, bool sends,
                  const Stage& other, int replica) {
  const bool split = rank_plan.layout().splits_sequence;
  const int64_t elements = buffer.elements().count * (split ? rank_plan.stage().tensor : 1);
  const std::pair own(rank_plan.stage().tensor, rank_plan.tensor_index());
  for (int index = 0; index < other.tensor; ++index) {
    const std::pair peer(other.tensor, index);
    const Range part = sends ? passed(elements, split, own, peer) : passed(elements, split, peer, own);
    bind_message(exchange, id, part, other.rank_at(replica, index), sends);
  }
}

}  // namespace

Program add_stage_transfers(Program program, const RankPlan& rank_plan, const Schedule& schedule) {
  const Layout& layout = rank_plan.layout();
  if (layout.stage_count() == 1) return program;
  std::map<int, int> segment_after;  // the last unit of each segment
  for (int segment = 1; segment < layout.segment_count(); ++segment)
    segment_after[layout.segments[segment].first_unit - 1] = segment;

  TimedActions exchanges;
  for (BufferId id = 0; id < std::ssize(program.buffers); ++id) {
    const Buffer& buffer = program.buffers[id];
    const bool forward = buffer.role == Role::output;
    const auto border = segment_after.find(buffer.owner);
    if ((!forward && buffer.role != Role::d_output) || border == segment_after.end()) continue;
    if (!forward && buffer.owner < rank_plan.model().first_trained_unit()) continue;
    const int from = border->second - (forward ? 1 : 0), to = border->second - (forward ? 0 : 1);
    const bool sends = layout.stage_of(from) == rank_plan.stage_number();
    const int other = layout.stage_of(sends ? to : from);
    const int64_t time = (forward ? schedule.forward_end : schedule.backward_end)[from][buffer.micro_batch];
    add_messages(exchange_at(exchanges, time, ProcessGroup::world), rank_plan, id, buffer, sends,
                 layout.stages[other], schedule.stages[other].replica_of[buffer.micro_batch]);
  }
  return insert_by_time(std::move(program), std::move(exchanges));
}

}  // namespace strata::inline parallel
