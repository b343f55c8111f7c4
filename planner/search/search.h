#pragma once

// Finds the fastest plans. The answer depends on the problem and the cluster alone, not on threads or time.

#include <algorithm>
#include <optional>
#include <vector>

#include "planner/outcome.h"

namespace strata::planner {

struct Findings {
  std::vector<Outcome> plans;  // those that fit, fastest first, and each of another kind

  // Where the job leaves the layout open: the best that fit among data x tensor x pipeline over all cards,
  // and on one card.
  std::optional<Outcome> best_even, best_single;
  bool skipped_even = false, skipped_single = false;  // some, as slower and too long to simulate

  // Those that do not fit and would be faster, nearest to fitting first. If no plan fits, simply the nearest.
  std::vector<Outcome> near_misses;

  int64_t estimated = 0, simulated = 0;
};

struct SearchOptions {
  int threads = 1;
  double effort = 1;  // scales how much is simulated

  // Without this there is one plan: the fastest that fits, or else the fastest.
  bool must_fit = true;

  // A search times shorter steps than a single plan gets, and shorter still with less effort.
  double whole_actions() const { return kWholeActions * (must_fit ? std::clamp(effort, 0.5, 1.0) / 5 : 1); }
};

// Throws an InputError if the engine refuses every choice.
Findings search(const Problem& problem, const SearchOptions& options = {});

}  // namespace strata::planner
