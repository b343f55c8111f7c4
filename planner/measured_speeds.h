#pragma once

// Planning again, from how long a running job's ranks take.

#include <optional>
#include <span>
#include <vector>

#include "planner/problem.h"

namespace strata::planner {

// Speeds that differ by less are taken to be equal.
constexpr double kSpeedNoise = 1.15;

// Each rank's speed against its card's rates, from the seconds that it works in a step of `choice`. The
// median rank has 1, as have all that are near it. A rank without work keeps its speed in `before`.
std::vector<double> measured_speeds(const Problem& problem, const Choice& choice,
                                    std::span<const double> busy_seconds, std::span<const double> before);

// A running job's cluster, in which each group is one node, with each rank's card so many times as fast.
Cluster with_speeds(Cluster cluster, std::span<const double> speeds);

// The share of a step's time that the problem's best plan would save over `choice`. 0 if that is the same
// plan, or if either cannot be timed.
double gain_of_best_plan(const Problem& problem, const Choice& choice);

}  // namespace strata::planner
