#pragma once

// Common GPUs.

#include <optional>
#include <string>
#include <string_view>

#include "planner/cluster/cluster.h"

namespace strata::planner {

// Whose kernels a card's rates are those of.
enum class Trainer : uint8_t { strata, published };

// Case, spaces, dashes and a leading "NVIDIA" or "GeForce" do not matter.
std::optional<Card> find_card(std::string_view name, Trainer trainer = Trainer::strata);

// For a name that is no card's: "Did you mean L4 or L40S?", or else a list of them all.
std::string suggest_card(std::string_view name);

}  // namespace strata::planner
