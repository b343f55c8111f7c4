#pragma once

#include <optional>

#include "engine/recovery/replan_rule.h"
#include "engine/recovery/stragglers.h"
#include "engine/setup/prepared_job.h"

namespace strata::engine {

// What a run passes on to its next start, so that this is planned for the measured speeds.
struct Replan {
  planner::Cluster profile;    // as the machines were when the command began
  std::vector<double> speeds;  // of each rank, against that
  planner::Cluster cluster;    // with those speeds
};

// Names the ranks that are slow, and says when the run should go on with another plan. All ranks make the
// same calls, and get the same answers.
class SpeedWatch {
 public:
  // `asked` has `auto` wherever the planner may choose. `earlier` is what the plan was made from, if
  // anything. Keeps references to all.
  SpeedWatch(const Job& asked, const PreparedJob& prepared, const std::optional<Replan>& earlier,
             const Environment& environment, double start_up_seconds, Ranks& ranks, Observer& observer);

  // After each step with a full batch. Whether to save, and start again with `replan`.
  bool after_step(const StepMetrics& metrics);

  // Once the checkpoint of `step` is safe. Tells the user and events.jsonl.
  Replan replan(int64_t step);

 private:
  void name_stragglers(std::span<const Pace> paces, const StepMetrics& metrics);
  const planner::Cluster& profile() const;
  double judge(std::span<const Pace> paces, const StepMetrics& metrics, double seconds);

  const Job& asked_;
  const PreparedJob& prepared_;
  const std::optional<Replan>& earlier_;
  Ranks& ranks_;
  Observer& observer_;
  PaceMeter meter_;
  double metered_seconds_ = 0;  // of the steps that the meter holds
  bool may_replan_;

  // Only the first rank keeps these up to date.
  Stragglers stragglers_;
  std::optional<ReplanRule> rule_;
  bool wants_paces_ = false;
  double gain_ = 0;
};

}  // namespace strata::engine
