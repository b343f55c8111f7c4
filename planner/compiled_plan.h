#pragma once

#include <optional>
#include <vector>

#include "models/model.h"
#include "offload/traffic.h"

namespace strata::planner {

// A plan, with one rank's verified programs.
struct CompiledPlan {
  Plan plan;
  models::BatchShape shape;
  int64_t micro_batch = 0;  // sequences
  int rank = 0;
  std::vector<Program> programs;
  std::optional<offload::Rates> rates;  // known only if it offloads, and is large enough to have a profile

  RankPlan rank_plan() const { return {plan, rank}; }
};

}  // namespace strata::planner
