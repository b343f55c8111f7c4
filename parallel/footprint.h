#pragma once

#include "parallel/program.h"

namespace strata {

// The memory that a rank's programs take. What the ranks share counts on the first.
struct Footprint {
  TierBytes arenas = {};
  int64_t listing_bytes = 0;  // on the host: the actions and buffers themselves, and their events

  TierBytes total() const { return {arenas[0], arenas[1] + listing_bytes, arenas[2]}; }
};

// The same with or without waits.
Footprint footprint_of(const std::vector<Program>& programs, int rank);

// Without the cost of deriving waits.
Footprint footprint_of(const Seat& seat);

// For a search: its cost does not grow with the batch. A long step's footprint follows from those of short
// ones, and so may be a little off.
Footprint estimate_footprint(const Seat& seat);
bool is_footprint_exact(const Seat& seat);

// Of the state alone, which is known at once.
TierBytes state_bytes(const Seat& seat);

}  // namespace strata
