#pragma once

#include <vector>

#include "job/job.h"
#include "models/model.h"
#include "parallel/layout.h"

namespace strata::planner {

// The ranks and shares of each stage: from parallel.stages, or from data, tensor and pipeline. With `shards`,
// replicas cut their state. Errors are as in make_layout.
std::vector<Stage> make_stages(const Job& job, const Model& model, int ranks, bool shards);

}  // namespace strata::planner
