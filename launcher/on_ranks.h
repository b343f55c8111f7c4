#pragma once

// Runs a command as one of the ranks that mpirun or srun started, or as the only one.

#include <exception>
#include <functional>

#include "engine/environment.h"
#include "engine/observer.h"
#include "job/job.h"

namespace strata::launcher {

constexpr int kFinished = 0;
constexpr int kFailed = 1;
constexpr int kBadInput = 2;
constexpr int kStopped = 75;

using RankCommand =
    std::function<void(const Job& job, const engine::Environment& environment, engine::Observer& observer)>;

// Gives the exit status. Only the first rank speaks to `observer`, and an error that all ranks share is
// printed once. Any other error is printed by its rank, and ends them all.
int run_on_ranks(engine::Environment environment, const std::function<Job()>& read_job,
                 engine::Observer& observer, const RankCommand& command);

// Prints the error, and gives its exit status.
int report_error(const std::exception& error);

}  // namespace strata::launcher
