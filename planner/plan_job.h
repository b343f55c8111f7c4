#pragma once

// The planner. `plan`, `train`, `eval`, `generate` and the library all come here.

#include <memory>

#include "planner/cluster/machines.h"
#include "planner/refusal.h"
#include "planner/search/search.h"

namespace strata::planner {

// The first of the plans is the answer. It depends on the problem alone, and so on the machines' sizes and
// free disk, but not on their free memory. A job that fits nowhere throws DoesNotFit, with what is short.
//
// A small job gets first_fit, and a job that has only memory to give way to gets usual_choice if that fits.
// Those need no rates, and are simulated only for a cluster file. All others are searched.
Findings plan_job(const Problem& problem);

// A job on the ranks that run it. All ranks make the same calls.
class PlannedJob {
 public:
  // The first rank calls plan_job, on the machines' profile if that needs one. Keeps references to the model
  // and `machines`.
  PlannedJob(const Job& job, const Model& model, const OptimizerState& optimizer, Purpose purpose,
             Machines& machines, Device& device);

  const Problem& problem() const { return *problem_; }
  const Choice& choice() const { return findings_.plans.front().choice; }
  const Findings& findings() const { return findings_; }  // whole only on the first rank

  // This rank's verified programs, for its share of the model. Where less memory is free than the plan
  // expects, it gives way by recomputing and offloading, which change no bit. `held_bytes` are those of
  // RankLimits::of_free, and `communicator_bytes` what the plan's communicators have taken of the device.
  CompiledPlan compile(const Model& share, Device& device, int64_t held_bytes, int64_t communicator_bytes);

  // Whether that is likely to succeed, before the communicators are made.
  bool fits_now(Device& device, int64_t held_bytes) const;

  // Gives the problem the machines' rates, and the plan its prediction.
  void simulate(Device& device);

 private:
  void use_rates(Device& device);
  Survey survey_free(Device& device, int64_t held_bytes, int64_t communicator_bytes) const;

  Machines& machines_;
  std::unique_ptr<Problem> problem_;
  Findings findings_;
};

}  // namespace strata::planner
