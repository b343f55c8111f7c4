#pragma once

// Times a steady step by replaying the programs that the engine would run. A long step is timed by two short
// ones, so the cost does not grow with the batch.

#include <mutex>
#include <string>
#include <vector>

#include "core/error.h"
#include "planner/simulator/cohorts.h"
#include "planner/simulator/spending.h"

namespace strata::planner {

struct Prediction {
  double step_seconds = 0;
  Spending spending;              // along the step's critical path; it adds up to the step
  std::vector<TierBytes> memory;  // for each rank; what ranks share counts on the first
  int64_t written_bytes = 0;      // to NVMe in a step, by all ranks
  int cohorts = 0;
  int64_t actions = 0;  // that were compiled for them, which is what a simulation costs
  std::string trace;    // in Chrome's format, if it was asked for

  Spent bottleneck() const;
};

// No simulation builds more, over all its cohorts. An action takes up to about 2 KiB while it is simulated.
constexpr double kMostActionsAtOnce = 300e3;

constexpr double kWholeActions = 40e3;

// Where the chunks alone make a step large, the same bytes are timed in chunks up to so many times larger.
constexpr int kMostCoarsening = 64;
// Filling one rank's tiers takes about as long as simulating this many.
constexpr int64_t kActionsOfFilling = 4000;

struct SimulationOptions {
  int threads = 1;
  bool traces = false;
  bool is_memory_rough = false;  // which is quicker, and about a hundredth off
  Merging merging = Merging::alike;
  int most_cohorts = INT32_MAX;
  double whole_actions = kWholeActions;  // a step of more is timed by shorter ones

  // Shared by simulations that run at once. A large one holds it, so that their memory does not add up.
  std::mutex* large_turn = nullptr;
};

// Thrown before the programs are built: the plan has too many cohorts, or even a short step too many actions.
struct TooLarge : InputError {
  explicit TooLarge(int64_t spent)
      : InputError(
            "The plan is too large to simulate: its ranks differ too much, or its stages move too much "
            "state for each micro-batch. Use parallel.schedule=layer-major, or leave more keys auto."),
        actions(spent) {}

  int64_t actions;  // as in a Prediction: what it cost to find that out
};

Prediction simulate(const Scenario& scenario, const Cluster& cluster, const SimulationOptions& options = {});

}  // namespace strata::planner
