#pragma once

#include <optional>

#include "planner/search/sketch.h"

namespace strata::planner {

// Gives a candidate without stages its batch shares by speed, its layers by speed and memory, and its state
// shares by memory; then normalizes it, and spares the blocks that have room from recomputation. Nothing if
// it cannot run.
std::optional<Estimate> balance(Candidate& candidate, RoughCosts& costs,
                                std::span<const double> memory_ratios);

}  // namespace strata::planner
