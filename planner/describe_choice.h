#pragma once

#include <string>

#include "planner/problem.h"

namespace strata::planner {

// "8 H100-80GB + 2 RTX-4090"
std::string describe_cards(const std::vector<int>& places, const std::vector<Worker>& workers);

// "8 H100-80GB, data 4 x tensor 2 x pipeline 1, ZeRO-1, micro-batch 2, recompute none"
std::string describe(const Choice& choice, const Problem& problem);

}  // namespace strata::planner
