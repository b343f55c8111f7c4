#pragma once

#include "checkpoint/levels.h"
#include "engine/folder/run_folder.h"
#include "engine/recovery/health.h"

namespace strata::engine {

// Puts away the checkpoints that a rollback casts doubt on. After a spike it returns, and the run will pass
// over `suspect_samples`. After any other it throws a Shared error. All ranks call
// this, once no save is under way; only the first has the folder.
void go_back(const Rollback& rollback, Range suspect_samples, const Job& job,
             const checkpoint::Storage& storage, RunFolder* folder, Ranks& ranks);

}  // namespace strata::engine
