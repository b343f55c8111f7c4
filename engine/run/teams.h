#pragma once

#include <array>
#include <memory>

#include "core/communicator.h"
#include "parallel/seat.h"

namespace strata {

// A rank's communicator for each of its teams.
class Teams {
 public:
  // All ranks of `world` call this.
  Teams(Device& device, const Seat& seat, RankGroup& world);

  Communicator& operator[](Team team) const { return *communicators_[static_cast<int>(team)]; }

 private:
  std::array<std::shared_ptr<Communicator>, kTeamCount> communicators_;
};

}  // namespace strata
