#pragma once

#include <filesystem>
#include <string>

#include "planner/problem.h"

namespace strata::launcher {

// A shell command that starts the job on the choice's cards. Nodes without names are node0, node1 and so on.
std::string launch_line(const planner::Choice& choice, const std::vector<planner::Worker>& workers,
                        const std::filesystem::path& job_file, const std::string& program = "strata");

}  // namespace strata::launcher
