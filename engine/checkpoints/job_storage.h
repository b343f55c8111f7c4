#pragma once

#include "checkpoint/levels.h"
#include "core/ranks.h"
#include "engine/environment.h"
#include "engine/folder/run_record.h"
#include "job/job.h"

namespace strata::engine {

// Where the job keeps its checkpoints. Clears the hosts' levels that it uses of runs that cannot go on. All
// ranks call this; only the first has the run's record.
checkpoint::Storage open_storage(const Job& job, const RunRecord& record, const Environment& environment,
                                 Ranks& ranks);

}  // namespace strata::engine
