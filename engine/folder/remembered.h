#pragma once

// A run remembers what it was told, so that a forgotten override changes and deletes nothing.

#include "core/json.h"
#include "job/job.h"

namespace strata::engine {

// For run.json. `given` has each key that was stated, with its value, and `file` what the job file said.
Json settings_to_remember(const Job& job);

// The job, with the values of the run in its folder for the keys that it does not state. Keys that say where
// to compute, or what to do in one start only, are not remembered. Throws an InputError if the job file's
// value would take the place of an earlier override, and so change a result or delete a checkpoint.
Job with_remembered_settings(Job job);

}  // namespace strata::engine
