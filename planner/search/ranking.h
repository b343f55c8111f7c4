#pragma once

// The order of simulated plans.

#include <vector>

#include "planner/outcome.h"

namespace strata::planner {

// The faster, and of two that are as fast the plainer.
bool is_better(const Outcome& a, const Outcome& b);

// Fastest first. But of those that are nearly as fast as the first, the ones that write nothing to an SSD and
// have memory to spare come before the others.
void sort_by_preference(std::vector<const Outcome*>& outcomes);

// Plans of one kind differ only in details.
std::vector<Outcome> first_of_each_kind(const std::vector<const Outcome*>& outcomes, size_t most);

}  // namespace strata::planner
