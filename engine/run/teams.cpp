#include "engine/run/teams.h"

#include <algorithm>

namespace strata {

Teams::Teams(Device& device, const Seat& seat, RankGroup& world) {
  for (int number = 0; number < kTeamCount; ++number) {
    const auto team = static_cast<Team>(number);
    const std::vector<int> members = seat.members(team);
    // A communicator takes memory on a GPU, so teams of the same ranks on the same stream share one.
    for (int earlier = 0; earlier < number; ++earlier) {
      const auto other = static_cast<Team>(earlier);
      if (stream_of(other) == stream_of(team) && seat.members(other) == members)
        communicators_[number] = communicators_[earlier];
    }
    const auto place =
        static_cast<int>(std::find(members.begin(), members.end(), seat.rank()) - members.begin());
    std::unique_ptr<RankGroup> group = world.split(communicators_[number] ? -1 : members.front(), place);
    if (group) communicators_[number] = open_communicator(device, std::move(group));
  }
}

}  // namespace strata
