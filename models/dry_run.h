#pragma once

// Calls each unit on a stream that runs nothing, and notes what it queues. So what the planner knows of a
// unit's kernels, scratch and collectives cannot drift from what the unit does.

#include <functional>
#include <vector>

#include "core/unit_work.h"
#include "models/model.h"

namespace strata::models {

// Of a kernel that units launch.
Work work_of(const Op& op);

// What bears on the time of the experts' kernels.
struct ExpertSetting {
  int64_t exchanged_sequences = 0;  // as in Batch::most_tokens
  double filled = 1;                // the part of all replicas' exchanged tokens that is no padding
  int64_t tile_rows = 0;            // a grouped product takes each expert's rows in multiples of this
};

// On a micro-batch of this many full sequences, in which every token has a target. Without `trains` there are
// only forward passes. `on_kernel` also sees the kernels that the engine runs for the units, such as a
// gradient's norm.
std::vector<UnitWork> dry_run(const Model& model, const BatchShape& shape, int64_t sequences, bool trains,
                              const std::function<void(const Op&)>& on_kernel = {},
                              const std::function<void(const Op&)>& on_side_kernel = {},
                              const ExpertSetting& experts = {});

// Notes each unit's collectives in its cost.
void declare_collectives(ModelCost& cost, const Model& model, const BatchShape& shape, bool trains);

// The most that the kernels of such a job ask for at once, and how much of that is the side stream's.
int64_t most_scratch_bytes(const Model& model, const BatchShape& shape, bool trains, Device& device);
int64_t side_scratch_bytes(const Model& model, const BatchShape& shape, bool trains, Device& device);

}  // namespace strata::models
