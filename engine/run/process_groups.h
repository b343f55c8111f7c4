#pragma once

#include <algorithm>
#include <array>
#include <memory>

#include "core/communicator.h"
#include "parallel/rank_plan.h"

namespace strata::engine {

// A rank's communicator for each of its process groups.
class ProcessGroups {
 public:
  // All ranks of `world` call this.
  ProcessGroups(Device& device, const RankPlan& rank_plan, RankGroup& world) {
    for (int number = 0; number < kProcessGroupCount; ++number) {
      const auto process_group = static_cast<ProcessGroup>(number);
      const std::vector<int> members =
          process_group == ProcessGroup::gather && process_group != rank_plan.gather_group()
              ? std::vector{rank_plan.rank()}
              : rank_plan.members(process_group);
      // A communicator takes memory on a GPU, so process groups of the same ranks on the same stream share
      // one.
      for (int earlier = 0; earlier < number; ++earlier) {
        const auto other = static_cast<ProcessGroup>(earlier);
        if (stream_of(other) == stream_of(process_group) && rank_plan.members(other) == members)
          communicators_[number] = communicators_[earlier];
      }
      const auto place = static_cast<int>(std::ranges::find(members, rank_plan.rank()) - members.begin());
      std::unique_ptr<RankGroup> group = world.split(communicators_[number] ? -1 : members.front(), place);
      if (group)
        communicators_[number] =
            open_communicator(device, std::move(group), process_group == ProcessGroup::tensor);
    }
  }

  Communicator& operator[](ProcessGroup process_group) const {
    return *communicators_[static_cast<int>(process_group)];
  }

 private:
  std::array<std::shared_ptr<Communicator>, kProcessGroupCount> communicators_;
};

}  // namespace strata::engine
