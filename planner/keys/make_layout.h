#pragma once

// Between a job's `parallel` keys and a Layout.

#include <string>
#include <vector>

#include "core/reporter.h"
#include "job/job.h"
#include "models/model.h"
#include "parallel/plan.h"

namespace strata::planner {

// What the job's `parallel` section means on this many ranks; the planner settles the wave, and may turn 1F1B
// into zero-bubble. Keys left `auto` give data parallelism. A layout that does not fit the ranks or the model
// is an InputError that names values that do. `job` has its sequence length resolved.
Layout make_layout(const Job& job, const Model& model, int ranks);

// The ranks and shares of each stage: from parallel.stages, or from data, tensor and pipeline. With `shards`,
// replicas cut their state. Errors are as in make_layout.
std::vector<Stage> make_stages(const Job& job, const Model& model, int ranks, bool shards);

// Sets the stages' expert parallelism, from parallel.expert. Errors are as in make_layout.
void divide_experts(const Job& job, const Model& model, std::vector<Stage>& stages);

// Throws an InputError unless parallel.expert_order is empty, or has each expert of each layer.
void check_expert_order(const Job& job, const Model& model);

// A stage for each rank, and the model as one segment until plan_rotation cuts it. A key that asks for
// something else is an InputError.
Layout round_robin_layout(const Job& job, int units, int ranks);

// Those that the keys take, if each degree that is `auto` is 1.
int64_t fewest_ranks(const Job::Parallel& keys);

// "1, 2 or 4", each times `unit`.
std::string divisors_of(int64_t number, int64_t most = INT64_MAX, int64_t unit = 1);

// Gives a notice for keys that ask for sharding, but have nothing to shard over.
void mention_idle_keys(const Job& job, const Layout& layout, Reporter& reporter);

// Gives a notice if a round-robin plan leaves its ranks idle for much of a step.
void mention_idle_rotation(const Plan& plan, Reporter& reporter);

// Fills in the keys that were `auto`.
void record_layout(const Layout& layout, Job::Parallel& keys);

// None in round-robin order, where a stage has no blocks of its own.
std::vector<int> blocks_of_stages(const Layout& layout);

// "8 ranks: data 2 x tensor 2 x pipeline 2, ZeRO-1, ..."
std::string describe(const Layout& layout, const Job::Parallel& keys);

}  // namespace strata::planner
