#pragma once

// Chooses a rank's tiers.

#include <functional>
#include <optional>

#include "parallel/rank_plan.h"

namespace strata::offload {

// Empty where the choice is open. Norms are too small to be worth moving, and stay on the device.
struct TierWishes {
  std::optional<Tier> weights, gradients, optimizer, activations;

  bool operator==(const TierWishes&) const = default;
};

constexpr TierWishes kResident = {Tier::device, Tier::device, Tier::device, Tier::device};

// What a rank's programs may take.
struct MemoryLimit {
  int64_t device_bytes = 0;
  int64_t host_bytes = 0;
  bool shared = false;  // the device's arena counts as the host's too

  bool holds(const TierBytes& arenas) const;
};

using FootprintOf = std::function<TierBytes(const RankPlan&)>;

// Whether Offload::holds_experts makes a difference: some layer's experts come in pieces, and travel.
bool moves_experts(const RankPlan& rank_plan);

// Whether it does, and the plan's tiers fit with it.
bool holds_experts_within(const MemoryLimit& limit, Plan plan, int rank, const FootprintOf& footprint_of);

// Both keep the host_update_share and gradient_dtype of `plan.offload`, and choose the rest.

// Takes the least memory: what is open goes to NVMe, through few slots, and experts stream.
Offload leanest_offload(const Plan& plan, int rank, const TierWishes& wishes);

// Holds experts for a visit, adds slots, and then moves what is open to the fastest tier that it fits in:
// weights first, then gradients, activations and optimizer state. Gives the leanest if even that does not
// fit.
Offload fill_tiers(Plan plan, int rank, const TierWishes& wishes, const MemoryLimit& limit,
                   const FootprintOf& footprint_of);

}  // namespace strata::offload
