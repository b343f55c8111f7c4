#pragma once

#include <span>
#include <vector>

#include "engine/recovery/paces.h"

namespace strata::engine {

struct Straggler {
  int rank = 0;
  double busy_seconds = 0;     // in a step, lately
  double planned_seconds = 0;  // that it should take
  double lost_seconds = 0;     // by the job, in each step
};

// Finds ranks that are steadily slower than planned. A plan gives the replicas of a stage work in proportion
// to their speed, so each is held to their median. A rank without replicas is held to its own best.
class Stragglers {
 public:
  // `speeds` are those that the plan allows for, if it was made from measured ones. A rank that does better
  // than that makes no straggler of the others.
  Stragglers(const Layout& layout, int micro_batches, std::span<const double> speeds = {});

  // Gives those that have just become stragglers.
  std::vector<Straggler> judge(std::span<const Pace> paces);

 private:
  std::vector<Stage> stages_;
  std::vector<double> loads_;
  std::vector<bool> is_named_;
};

}  // namespace strata::engine
