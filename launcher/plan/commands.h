#pragma once

// `strata plan` and `strata profile`. All ranks call them, and only the first gets the text to print.

#include <filesystem>
#include <string>

#include "engine/environment.h"
#include "job/job.h"

namespace strata::launcher {

// A path that is empty is not used.
struct PlanRequest {
  std::filesystem::path cluster;  // without it, the ranks' own profile
  std::filesystem::path out;
  std::filesystem::path trace;
  bool json = false;
};

// If no plan fits, and the job leaves something to choose, that is an InputError.
std::string plan(const Job& job, const PlanRequest& request, const engine::Environment& environment,
                 Reporter& reporter);

// Of the job, only the keys that choose the device, its threads, its memory and its disks count.
std::string profile(const Job& job, const std::filesystem::path& out, const engine::Environment& environment,
                    Reporter& reporter);

}  // namespace strata::launcher
