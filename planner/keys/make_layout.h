#pragma once

#include <string>

#include "core/reporter.h"
#include "job/job.h"
#include "models/model.h"
#include "parallel/layout.h"

namespace strata::planner {

// What the job's `parallel` section means on this many ranks; the planner settles the wave, and may turn 1F1B
// into zero-bubble. Keys left `auto` give data parallelism. A layout that does not fit the ranks or the model
// is an InputError that names values that do. `job` has its sequence length resolved.
Layout make_layout(const Job& job, const Model& model, int ranks);

// Gives a notice for keys that ask for sharding, but have nothing to shard over.
void mention_idle_keys(const Job& job, const Layout& layout, Reporter& reporter);

// Fills in the keys that were `auto`.
void record_layout(const Layout& layout, Job::Parallel& keys);

// None in round-robin order, where a stage has no blocks of its own.
std::vector<int> blocks_of_stages(const Layout& layout);

// "8 ranks: data 2 x tensor 2 x pipeline 2, ZeRO-1, ..."
std::string describe(const Layout& layout, const Job::Parallel& keys);

}  // namespace strata::planner
