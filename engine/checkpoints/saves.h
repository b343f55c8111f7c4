#pragma once

#include <chrono>

#include "checkpoint/saver.h"
#include "core/ranks.h"
#include "engine/observer.h"
#include "engine/run/engine.h"
#include "engine/run_length.h"
#include "job/job.h"

namespace strata::engine {

// Decides when a training run saves, and to which levels. All ranks make the same calls.
class Saves {
 public:
  // Keeps references to `length` and the last three. `header` has all that the run's manifests share but
  // files and tensors, and the progress so far.
  Saves(const Job& job, const RunLength& length, const checkpoint::Storage& storage,
        checkpoint::SaverOptions options, checkpoint::Manifest header, Engine& engine, Ranks& ranks,
        Observer& observer);

  // Starts what is due, and with `must_keep` a save to the run folder. The engine takes the snapshot as it
  // goes on. Adds the time that this takes to the metrics, and throws if an earlier save has failed.
  // A step that is not sound puts off what is due, and does not vouch for the save before it.
  void after_step(const checkpoint::Progress& progress, bool is_sound, bool must_keep, StepMetrics& metrics);

  // Starts a save of the latest step to the run folder, unless that has it or is getting it.
  void keep(const checkpoint::Progress& progress);

  // Whether the latest save holds a sound model. Only then does it take the place of older ones.
  void vouch(bool is_sound) { saver_.vouch(is_sound); }

  // Waits until all that was started is committed.
  void finish();

 private:
  using Clock = std::chrono::steady_clock;

  checkpoint::ByLevel<bool> due_by_time();
  void start(const checkpoint::Progress& progress, checkpoint::ByLevel<bool> levels, bool is_milestone);
  checkpoint::Manifest header_of(const checkpoint::Progress& progress, bool is_milestone) const;
  void report(const std::vector<checkpoint::Saved>& saves);

  const RunLength& length_;
  Engine& engine_;
  Ranks& ranks_;
  Observer& observer_;
  checkpoint::ByLevel<Job::Interval> intervals_;
  checkpoint::ByLevel<Clock::time_point> started_;  // each level's latest save
  checkpoint::ByLevel<bool> owed_;
  job::RunPoint between_milestones_;
  bool owes_milestone_ = false;
  checkpoint::Manifest header_;
  int64_t kept_step_ = 0;  // the newest in the run folder
  checkpoint::Saver saver_;
  bool has_saved_ = false, said_waiting_ = false, said_skipping_ = false;
};

}  // namespace strata::engine
