#pragma once

// A run that goes on keeps the plan that it had, since a plan decides the order of sums.

#include <optional>

#include "checkpoint/manifest.h"
#include "job/job.h"

namespace strata::engine {

// The job with the checkpoint's values for the layout, the micro-batch, the order and the wave, where they
// were `auto` then too. Nothing if one of them was given then, and is `auto` now.
std::optional<Job> with_earlier_plan(Job job, const checkpoint::Manifest& checkpoint);

// Whether a job, with nothing left `auto`, sums in the order that the checkpoint's did.
bool has_same_plan(const Job& resolved, const checkpoint::Manifest& checkpoint);

}  // namespace strata::engine
