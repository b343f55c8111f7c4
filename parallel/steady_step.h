#pragma once

// Shortcuts for the planner, which tries many plans and times only their steady step.

#include "parallel/fill_tiers.h"
#include "parallel/footprint.h"

namespace strata {

// It waits as if it were the job's only program, and takes no snapshots.
Program compile_steady_step(const Seat& seat);

// From the steady step alone, which nearly always takes the most.
Footprint footprint_by_steady_step(const Seat& seat);

// As estimate_footprint, but a long step's is by the steady step alone.
Footprint quick_footprint_of(const Seat& seat);

// Always by the steady step, and from a single short one.
Footprint rough_footprint_of(const Seat& seat);

// As fill_tiers, by rough footprints.
Offload fill_tiers_roughly(Plan plan, int rank, const TierWishes& wishes, const Room& room);

}  // namespace strata
