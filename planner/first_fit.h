#pragma once

// The quick strategy, which needs no rates: start from what is usually fastest, and give way to memory.

#include <optional>
#include <vector>

#include "planner/survey.h"

namespace strata::planner {

// The layout that the job's keys mean, with data parallelism for what they leave open, and the settings that
// are usually fastest. Throws an InputError if there is none.
Choice usual_choice(const Problem& problem);

// On the layout of `start`, the one that takes least of the device.
Choice leanest_choice(const Problem& problem, const Choice& start);

// On the layout of `start`, halves the micro-batch, then the wave, gives up zero-bubble order, recomputes,
// and only then offloads. The first that fits the cluster's sizes, or else the last.
Choice first_fit(const Problem& problem, const Choice& start);

// The choice with each recomputation and each reach of offloading that the job allows, from its own on. They
// all give the same bits.
std::vector<Choice> concessions(const Problem& problem, const Choice& choice);

// The first of those that fits, and if possible one whose experts need not stream.
std::optional<Choice> give_way(const Problem& problem, const Choice& choice, const Survey& survey);

}  // namespace strata::planner
