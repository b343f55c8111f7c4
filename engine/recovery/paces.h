#pragma once

#include <optional>
#include <vector>

#include "core/rank_group.h"
#include "engine/observer.h"
#include "parallel/plan.h"

namespace strata::engine {

// The part of `seconds` for which a rank's own hardware was working. It leaves out every other kind of wait,
// and so that for a disk, which hosts may share.
double busy_part_of(double seconds, const WaitSeconds& waits);

// How long a rank has worked in each of its latest steps.
struct Pace {
  static constexpr size_t kSteps = 10;  // that are judged together

  // A rank has changed if each of those takes this many times more or less, and this much longer or shorter.
  static constexpr double kLeastRatio = 1.15, kLeastSeconds = 0.02;

  double least = 0, median = 0, most = 0;
  double best = 0;  // the least median so far
};

// For each rank: its micro-batches, over its planned speed. The replicas of a stage should take times in this
// ratio.
std::vector<double> planned_loads(const Layout& layout, int micro_batches);

// Notices when some rank's pace changes. Until one does, a rank exchanges a few numbers every ten steps,
// however large the job is. All ranks make the same calls.
class PaceMeter {
 public:
  // Keeps a reference to `ranks`.
  PaceMeter(const Layout& layout, int micro_batches, RankGroup& ranks);

  // Whether this step is the last of ten.
  bool add_step(double busy_seconds);

  // After such a step: each rank's pace, if one has changed since they were last given, or if they are wanted
  // anyway. Else nothing.
  std::vector<Pace> exchange(bool are_wanted);

 private:
  double due_seconds(double Pace::*figure);

  RankGroup& ranks_;
  std::unique_ptr<RankGroup> stage_;  // null without other replicas
  int tensor_ = 1;
  double load_ = 1;
  std::vector<double> seconds_;
  Pace pace_;
  double first_median_ = 0;
  double known_ratio_ = 1;  // of its time to its due, when paces were last given
};

}  // namespace strata::engine
