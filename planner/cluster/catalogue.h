#pragma once

// Common GPUs.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "planner/cluster/cluster.h"

namespace strata::planner {

// Whose kernels a card's rates are those of.
enum class Trainer : uint8_t { strata, published };

// Case, spaces, dashes and a leading "NVIDIA" or "GeForce" do not matter.
std::optional<Card> find_card(std::string_view name, Trainer trainer = Trainer::strata);

std::vector<std::string> card_names();

// The names that `name` may have been meant for, which may be none.
std::vector<std::string> near_card_names(std::string_view name);

}  // namespace strata::planner
