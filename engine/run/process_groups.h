#pragma once

#include <array>
#include <memory>

#include "core/communicator.h"
#include "parallel/rank_plan.h"

namespace strata::engine {

// A rank's communicator for each of its process groups.
class ProcessGroups {
 public:
  // All ranks of `world` call this.
  ProcessGroups(Device& device, const RankPlan& rank_plan, RankGroup& world);

  Communicator& operator[](ProcessGroup process_group) const {
    return *communicators_[static_cast<int>(process_group)];
  }

 private:
  std::array<std::shared_ptr<Communicator>, kProcessGroupCount> communicators_;
};

}  // namespace strata::engine
