#include "planner/memory/linear_footprint.h"

#include "planner/memory/step_size.h"

namespace strata::planner {
namespace {

int64_t& in(TierBytes& bytes, Tier tier) {
  return bytes[static_cast<int>(tier)];
}

// Of one micro-batch, off the device and on it.
TierBytes activation_bytes(const RankPlan& rank_plan) {
  const Plan& plan = rank_plan.plan();
  TierBytes bytes = {};
  for (int unit = 0; unit < plan.unit_count(); ++unit) {
    if (rank_plan.runs(unit))
      in(bytes, plan.offload.activations_of(unit)) +=
          saved_bytes(rank_plan.model().units[unit], plan.recompute[unit]);
  }
  return bytes;
}

}  // namespace

LinearFootprint::Basis::Basis(const RankPlan& leanest) {
  const Footprint built = rough_footprint_of(leanest);
  listing_bytes_of_action =
      static_cast<double>(built.listing_bytes) / size_step(leanest).actions(leanest.plan());
  const TierBytes state = of_state(leanest), each = activation_bytes(leanest);
  for (const int tier : {kOnHost, kOnDisk}) {
    if (each[tier] > 0)
      held_micro_batches =
          static_cast<double>(built.arenas[tier] - state[tier]) / static_cast<double>(each[tier]);
  }
  const TierBytes homes = of_homes(leanest);
  for (int tier = 0; tier < kTierCount; ++tier) rest[tier] = built.arenas[tier] - homes[tier];
}

TierBytes LinearFootprint::operator()(const RankPlan& rank_plan) const {
  const Offload& offload = rank_plan.plan().offload;
  std::optional<Basis>& basis = offload.prefetches_experts ? prefetching_
                                : offload.holds_experts    ? holding_
                                                           : streaming_;
  if (!basis) {
    Plan plan = leanest_;
    plan.offload.holds_experts = offload.holds_experts;
    plan.offload.prefetches_experts = offload.prefetches_experts;
    basis.emplace(RankPlan(plan, rank_));
  }
  TierBytes bytes = basis->of_homes(rank_plan);
  for (int tier = 0; tier < kTierCount; ++tier) bytes[tier] += basis->rest[tier];
  bytes[kOnHost] +=
      static_cast<int64_t>(basis->listing_bytes_of_action * size_step(rank_plan).actions(rank_plan.plan()));
  return bytes;
}

TierBytes LinearFootprint::Basis::of_homes(const RankPlan& rank_plan) const {
  TierBytes bytes = of_state(rank_plan);
  const TierBytes each = activation_bytes(rank_plan);
  for (int tier = 0; tier < kTierCount; ++tier)
    bytes[tier] += static_cast<int64_t>(held_micro_batches * static_cast<double>(each[tier]));
  return bytes;
}

TierBytes LinearFootprint::of_state(const RankPlan& rank_plan) {
  const Plan& plan = rank_plan.plan();
  const Offload& offload = plan.offload;
  TierBytes bytes = {};
  for (int group = 0; group < plan.group_count(); ++group) {
    const Placement& placement = rank_plan.placement(group);
    const auto [weights, gradient, optimizer] = offload.homes_of(group);
    if (!placement.shares_weights || rank_plan.rank() == 0)
      in(bytes, weights) += placement.weights.count * size_of(plan.dtype_of(group));
    in(bytes, gradient) +=
        placement.gradient.count * size_of(gradient == Tier::device ? DType::f32 : offload.gradient_dtype);
    if (!placement.updates()) continue;
    const double each = plan.optimizer.bytes(plan.dtype_of(group), rank_plan.model().groups[group].spec);
    in(bytes, optimizer) += static_cast<int64_t>(static_cast<double>(placement.shard.count) * each);
  }
  for (int pool = 0; pool < kPoolCount; ++pool)
    in(bytes, tier_of(static_cast<Pool>(pool))) += offload.slots[pool] * offload.slot_bytes();
  return bytes;
}

}  // namespace strata::planner
