#pragma once

#include <vector>

#include "parallel/plan.h"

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
  static constexpr size_t kSteps = 10;  // that are judged together

  Stragglers(const Layout& layout, int micro_batches);

  // Takes the time that each rank did not wait for others in a step. Gives those that have just become
  // stragglers.
  std::vector<Straggler> add_step(const std::vector<double>& busy_seconds);

 private:
  struct Rank {
    int stage = 0;
    int replica = 0;
    double load = 1;            // its micro-batches, over its planned speed
    std::vector<double> paces;  // its times since it was last judged, over its load
    double best_pace = 0;       // of its medians so far
    bool is_named = false;
  };

  double planned_pace(const Rank& rank, const std::vector<double>& medians) const;

  std::vector<Rank> ranks_;
};

}  // namespace strata::engine
