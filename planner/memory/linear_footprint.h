#pragma once

#include <optional>

#include "planner/memory/footprint.h"

namespace strata::planner {

// A rank's footprint for any choice of tiers, from a single program. What has its home in a tier adds its
// size there, and the rest stays as it was in that program. So filling the tiers builds one program, and not
// one for each step of a bisection. Experts that are held for a visit and experts that stream need one each.
class LinearFootprint {
 public:
  // `leanest` has all that may move off the device.
  explicit LinearFootprint(const RankPlan& leanest) : leanest_(leanest.plan()), rank_(leanest.rank()) {}

  TierBytes operator()(const RankPlan& rank_plan) const;

  // With the staging slots. It is known at once.
  static TierBytes of_state(const RankPlan& rank_plan);

 private:
  struct Basis {
    explicit Basis(const RankPlan& leanest);

    TierBytes of_homes(const RankPlan& rank_plan) const;

    TierBytes rest = {};
    double held_micro_batches = 0;  // whose activations are off the device at once
    double listing_bytes_of_action = 0;
  };

  Plan leanest_;
  int rank_;
  mutable std::optional<Basis> streaming_, holding_, prefetching_;
};

}  // namespace strata::planner
