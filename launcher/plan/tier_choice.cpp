#include "launcher/plan/tier_choice.h"

#include "parallel/steady_step.h"
#include "parallel/step_size.h"
#include "planner/simulator/simulate.h"

namespace strata::planner {

double host_update_share(const Job& job, const Slot& slot) {
  const auto state_bytes = static_cast<double>(3 * size_of(job.optimizer.state));
  const double host =
      slot.group->host_rate / static_cast<double>(slot.group->cards.size()) / (6 + 2 * state_bytes);
  return job.offload.host_updates.value_or(
      slot.card->is_cpu() ? 1 : host / (host + slot.card->pcie_rate / (4 + state_bytes)));
}

Offload choose_tiers(Plan plan, int rank, const TierWishes& open, Room room) {
  // For what the other turns and programs take.
  room.device_bytes -= room.device_bytes / 100;
  room.host_bytes -= room.host_bytes / 100;
  const auto closed = [](const std::optional<Tier>& tier) { return tier.value_or(Tier::device); };
  TierWishes tiers = {closed(open.weights), closed(open.gradients), closed(open.optimizer),
                      closed(open.activations)};
  // The leanest has the longest programs of all that fill_tiers_roughly tries.
  const auto take_leanest = [&] {
    plan.offload = leanest_offload(plan, rank, tiers);
    if (least_actions(plan, size_step(Seat(plan, rank))) > kMostActionsAtOnce)
      throw TooLarge(kActionsOfFilling);
  };
  const auto fits = [&] {
    take_leanest();
    return room.holds(rough_footprint_of(Seat(plan, rank)).total());
  };
  if (!fits()) {
    tiers.optimizer = open.optimizer;
    if (!fits()) tiers = open;
  }
  take_leanest();
  return fill_tiers_roughly(std::move(plan), rank, tiers, room);
}

}  // namespace strata::planner
