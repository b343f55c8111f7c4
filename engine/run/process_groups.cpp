#include "engine/run/process_groups.h"

#include <algorithm>

namespace strata::engine {

ProcessGroups::ProcessGroups(Device& device, const RankPlan& rank_plan, RankGroup& world) : device_(device) {
  const int64_t free_before = device.free_bytes();
  const auto members_of = [&](ProcessGroup process_group) {
    return rank_plan.uses(process_group) ? rank_plan.members(process_group) : std::vector{rank_plan.rank()};
  };
  for (int number = 0; number < kProcessGroupCount; ++number) {
    const auto process_group = static_cast<ProcessGroup>(number);
    const std::vector<int> members = members_of(process_group);
    // A communicator takes memory on a GPU, so process groups of the same ranks on the same stream share one.
    for (int earlier = 0; earlier < number; ++earlier) {
      const auto other = static_cast<ProcessGroup>(earlier);
      if (stream_of(other) == stream_of(process_group) && members_of(other) == members)
        communicators_[number] = communicators_[earlier];
    }
    const auto place = static_cast<int>(std::ranges::find(members, rank_plan.rank()) - members.begin());
    std::unique_ptr<RankGroup> group = world.split(communicators_[number] ? -1 : members.front(), place);
    if (group) {
      communicators_[number] =
          open_communicator(device, std::move(group),
                            /*makes_many_calls=*/stream_of(process_group) == StreamKind::compute);
    }
    if (!rank_plan.compresses(process_group)) continue;
    std::vector<int> nodes;
    nodes.reserve(members.size());
    for (const int member : members) nodes.push_back(rank_plan.plan().nodes[member]);
    compressed_[number].emplace(*communicators_[number], rank_plan.plan().transport, nodes);
  }
  device_bytes_ = std::max<int64_t>(free_before - device.free_bytes(), 0);
}

void ProcessGroups::connect_peers(const Program& program) {
  if (device_.info().shares_host_memory) return;
  std::array<std::vector<Direction>, kProcessGroupCount> added;
  for (const Action& action : program.actions) {
    if (action.kind != ActionKind::exchange && !action.is_compressed()) continue;
    const auto number = static_cast<int>(action.process_group.value());
    const auto add = [&](Direction direction) {
      if (connected_[number].insert(direction).second) added[number].push_back(direction);
    };
    if (action.is_compressed()) {
      for (const int peer : compressed(*action.process_group).peers()) {
        add({peer, true});
        add({peer, false});
      }
    } else {
      for (const Binding& binding : action.bindings) add({binding.peer, binding.role == Role::source});
    }
  }
  const int64_t free_before = device_.free_bytes();
  for (int number = 0; number < kProcessGroupCount; ++number) {
    if (!added[number].empty()) greet(*communicators_[number], added[number]);
  }
  device_bytes_ += std::max<int64_t>(free_before - device_.free_bytes(), 0);
}

void ProcessGroups::greet(Communicator& communicator, std::span<const Direction> directions) {
  const int64_t count = std::ssize(directions);
  const auto arena = device_.allocate(Tier::device, count * size_of(DType::i32));
  const auto stream = device_.create_stream(StreamKind::exchange);
  const Tensor words = Tensor::vector(arena->bytes().data(), DType::i32, count);
  std::vector<Send> sends;
  std::vector<Receive> receives;
  for (int64_t index = 0; index < count; ++index) {
    const auto [peer, is_sent] = directions[index];
    if (is_sent) {
      sends.push_back({words.slice_columns(index, 1), peer});
    } else {
      receives.push_back({words.slice_columns(index, 1), peer});
    }
  }
  communicator.exchange(sends, receives, *stream);
  stream->synchronize();
}

}  // namespace strata::engine
