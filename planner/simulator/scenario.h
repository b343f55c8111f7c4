#pragma once

#include <functional>
#include <vector>

#include "parallel/rank_plan.h"
#include "planner/cluster/cluster.h"
#include "planner/model_work.h"

namespace strata::planner {

// A plan on some of a cluster's cards. Its functions may be called from several threads at once.
struct Scenario {
  Plan plan;                    // what all ranks agree on
  std::vector<Worker> workers;  // for each rank
  int64_t sequences = 1;        // in a step
  int64_t micro_batch = 1;      // the most sequences that one can hold

  // On a rank of this replica.
  std::function<const ModelWork&(int stage, int replica, const MicroBatchSize&)> work;

  // What a rank takes of the host beside its programs and arenas.
  std::function<int64_t(const RankPlan&)> other_host_bytes;

  // Fills in what is the rank's own.
  std::function<void(Plan& plan, int rank)> settle;
};

}  // namespace strata::planner
