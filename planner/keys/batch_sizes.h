#pragma once

// How a step's sequences can be cut into micro-batches and waves.

#include <vector>

#include "core/reporter.h"
#include "job/job.h"
#include "parallel/layout.h"

namespace strata::planner {

// From `most` down by halves, each the smallest that cuts `total` into as few parts.
std::vector<int64_t> even_parts(int64_t total, int64_t most);

// How many micro-batches of at most this size a step has: enough to give the replicas their shares. The
// sequences are spread evenly over them.
int64_t micro_batch_count(const Job& job, const Layout& layout, int64_t micro_batch);

// The job's micro-batch, or those to try, largest first. Each loads the replicas as evenly as it can, leaves
// a pipeline enough micro-batches to fill it, and has at most `good_tokens`, unless one sequence has more.
std::vector<int64_t> micro_batch_sizes(const Job& job, const Layout& layout, int64_t good_tokens);

// The job's wave, or those to try, largest first.
std::vector<int> wave_sizes(const Job& job, const Layout& layout, int64_t micro_batch);

// Whether a step of such micro-batches is short enough to compile.
bool within_step_limit(const Job& job, const Layout& layout, int64_t micro_batch);

// Throws an InputError if a replica would get nothing, or past the limits of a micro-batch and a step.
void check_micro_batch(const Job& job, const Layout& layout, int64_t micro_batch);

// Gives a notice if the replicas cannot have their shares exactly, or the waves cannot fill the pipeline.
void mention_idle_ranks(const Job& job, const Layout& layout, int64_t micro_batch, Reporter& reporter);

}  // namespace strata::planner
