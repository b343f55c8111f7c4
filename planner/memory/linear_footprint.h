#pragma once

#include "planner/memory/footprint.h"

namespace strata::planner {

// A rank's footprint for any choice of tiers, from a single program. What has its home in a tier adds its
// size there, and the rest stays as it was in that program. So filling the tiers builds one program, and not
// one for each step of a bisection.
class LinearFootprint {
 public:
  // `leanest` has all that may move off the device.
  explicit LinearFootprint(const RankPlan& leanest);

  TierBytes operator()(const RankPlan& rank_plan) const;

  // With the staging slots. It is known at once.
  static TierBytes of_state(const RankPlan& rank_plan);

 private:
  TierBytes of_homes(const RankPlan& rank_plan) const;

  TierBytes rest_ = {};
  double held_micro_batches_ = 0;  // whose activations are off the device at once
  double listing_bytes_of_action_ = 0;
};

}  // namespace strata::planner
