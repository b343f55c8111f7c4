#include "planner/search/outcome.h"

#include <fmt/core.h>

#include <map>

#include "core/text.h"

namespace strata::planner {

Outcome try_choice(const Choice& choice, const Problem& problem, const Cluster& cluster,
                   const SimulationOptions& options) {
  const Scenario scenario = problem.scenario(choice);
  Outcome outcome = {choice, simulate(scenario, cluster, options)};
  const auto ranks = static_cast<int>(scenario.slots.size());

  // A card's memory is its rank's, and the lower tiers are its node's. A CPU's is its host's too.
  constexpr int kDevice = static_cast<int>(Tier::device), kHost = static_cast<int>(Tier::host);
  std::map<int, TierBytes> of_node;
  for (int rank = 0; rank < ranks; ++rank) {
    const TierBytes& own = outcome.prediction.memory[rank];
    TierBytes& sums = of_node[scenario.slots[rank].node];
    for (int tier = kHost; tier < kTierCount; ++tier) sums[tier] += own[tier];
    if (scenario.slots[rank].card->is_cpu()) sums[kHost] += own[kDevice];
  }

  int64_t& on_first_disk = of_node[scenario.slots.front().node][static_cast<int>(Tier::nvme)];
  const bool shares_disk =
      problem.offloads_to_run_folder && on_first_disk > 0 && scenario.slots.front().group->nvme.bytes > 0;
  if (shares_disk) on_first_disk += problem.run_folder_bytes;

  for (int rank = 0; rank < ranks; ++rank) {
    const Slot& slot = scenario.slots[rank];
    const TierBytes budget = problem.budget(slot, ranks);
    for (int tier = 0; tier < kTierCount; ++tier) {
      const int64_t needed =
          tier == kDevice ? outcome.prediction.memory[rank][tier] : of_node[slot.node][tier];
      // What lacks a disk is what the host is short of.
      const bool lacks_disk = tier > kHost && budget[tier] == 0 && needed > 0;
      const int64_t available = lacks_disk ? budget[kHost] : budget[tier],
                    all = needed + (lacks_disk ? available : 0);
      const double fullness = static_cast<double>(all) / static_cast<double>(std::max<int64_t>(available, 1));
      if (fullness <= outcome.fullness) continue;
      outcome.fullness = fullness;
      if (all <= available) continue;
      const std::string place =
          tier == kDevice ? fmt::format("the memory of rank {} ({})", rank, slot.card->name)
          : lacks_disk    ? fmt::format("the host memory of node {}, which has no NVMe disk,", slot.node)
          : tier == kHost ? fmt::format("the host memory of node {}", slot.node)
          : shares_disk && slot.node == scenario.slots.front().node
              ? fmt::format("the NVMe disk of node {}, with {} of checkpoints and the model,", slot.node,
                            format_bytes(problem.run_folder_bytes))
              : fmt::format("the NVMe disk of node {}", slot.node);
      outcome.shortfall =
          fmt::format("{} is short by {}: {} needed, {} available", place, format_bytes(all - available),
                      format_bytes(all), format_bytes(available));
    }
  }
  return outcome;
}

}  // namespace strata::planner
