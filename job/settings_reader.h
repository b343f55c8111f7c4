#pragma once

#include "job/job.h"
#include "job/paths.h"
#include "job/setting.h"

namespace strata::job {

// Lays `settings`, a map of keys and sections, over `job`. A name may be dotted, as in "optimizer.lr". A key
// replaces those of its alternatives that `job` had: train.epochs replaces train.steps. An unknown, repeated
// or ill-typed key is an InputError with its origin and the likely intent.
// Gives the keys that it has named.
std::set<std::string> apply_settings(const Setting& settings, const PathRules& paths, Job& job);

}  // namespace strata::job
