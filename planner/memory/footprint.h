#pragma once

#include "parallel/program.h"

namespace strata::planner {

// Places in a TierBytes.
constexpr int kOnDevice = static_cast<int>(Tier::device);
constexpr int kOnHost = static_cast<int>(Tier::host);
constexpr int kOnDisk = static_cast<int>(Tier::nvme);

// The memory that a rank's programs take. What the ranks share counts on the first.
struct Footprint {
  TierBytes arenas = {};
  int64_t listing_bytes = 0;  // on the host: the actions and buffers themselves, and their events

  TierBytes total() const { return {arenas[kOnDevice], arenas[kOnHost] + listing_bytes, arenas[kOnDisk]}; }
};

// The same with or without waits.
Footprint footprint_of(std::span<const Program> programs, int rank);

// Without the cost of deriving waits.
Footprint footprint_of(const RankPlan& rank_plan);

// For a search: its cost does not grow with the batch. A long step's footprint follows from those of short
// ones, and so may be a little off.
Footprint estimate_footprint(const RankPlan& rank_plan);
bool is_footprint_exact(const RankPlan& rank_plan);

// With a margin where it is an estimate, since gaps between buffers can make the real programs larger.
TierBytes safe_footprint(const RankPlan& rank_plan);

// From the steady step alone, which nearly always takes the most.
Footprint footprint_by_steady_step(const RankPlan& rank_plan);
// As estimate_footprint, but a long step's is by the steady step alone.
Footprint quick_footprint_of(const RankPlan& rank_plan);
// Always by the steady step, and from a single short one.
Footprint rough_footprint_of(const RankPlan& rank_plan);

}  // namespace strata::planner
