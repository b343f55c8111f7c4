#pragma once

#include <optional>

#include "engine/environment.h"
#include "engine/job/job.h"
#include "engine/ranks.h"
#include "models/model.h"
#include "planner/cluster.h"

namespace strata::planner {

// The planner's part in `strata train`. It stays out of a job whose step is too short to be worth a profile,
// and leaves a faulty job for the engine to refuse. All ranks make the same calls.
class PlannedRun {
 public:
  // On several ranks, chooses the keys that are `auto`. Keeps references to the last two.
  PlannedRun(Job job, const Environment& environment, Reporter& reporter);

  const Job& job() const { return job_; }

  // After training: reports the simulated step of the plan that ran, beside the measured one.
  void compare();

 private:
  bool is_worth_planning();
  Job with_step_size();
  bool load_profile();
  Json choose_keys(Job job);

  Job job_;
  const Environment& environment_;
  Ranks ranks_;
  std::optional<Model> model_;  // if the planner takes part
  std::optional<Cluster> cluster_;
};

}  // namespace strata::planner
