#pragma once

#include <functional>
#include <vector>

#include "core/unit_work.h"
#include "parallel/rank_plan.h"
#include "planner/cluster/cluster.h"

namespace strata::planner {

// A plan on some of a cluster's cards. Its functions may be called from several threads at once.
struct Scenario {
  Plan plan;                    // what all ranks agree on
  std::vector<Worker> workers;  // for each rank
  int64_t sequences = 1;        // in a step
  int64_t micro_batch = 1;      // the most sequences that one can hold

  // Each unit's work on one of this stage's ranks, for a micro-batch of so many sequences.
  std::function<const std::vector<UnitWork>&(int stage, int64_t sequences)> work;

  // What a rank takes of the host beside its programs and arenas.
  std::function<int64_t(const RankPlan&)> other_host_bytes;

  // Fills in what is the rank's own.
  std::function<void(Plan& plan, int rank)> settle;

  // The longer micro-batches come first.
  int64_t sequences_in(int number) const {
    return sequences / plan.micro_batches + (number < sequences % plan.micro_batches ? 1 : 0);
  }
};

}  // namespace strata::planner
