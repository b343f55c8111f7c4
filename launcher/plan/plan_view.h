#pragma once

// What `strata plan` prints.

#include <string>

#include "planner/expert_order.h"
#include "planner/problem.h"
#include "planner/search/search.h"

namespace strata::launcher {

// The keys that a plan sets, by section, except those that are `auto`.
Json planned_keys(const Job& job);

std::string findings_as_text(const planner::Findings& findings, const planner::Problem& problem,
                             const std::optional<planner::Dealing>& dealing = {});
Json findings_as_json(const planner::Findings& findings, const planner::Problem& problem,
                      const std::optional<planner::Dealing>& dealing = {});

}  // namespace strata::launcher
