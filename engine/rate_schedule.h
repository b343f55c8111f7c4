#pragma once

#include "engine/run_length.h"

namespace strata::engine {

// The rate of the step that `done` has just counted. After the warm-up it follows the share of the budget
// that was done before the step, as in `transformers`: the first such step has the peak, and none has a rate
// of 0. During the warm-up it moves `done.warm` on.
double learning_rate(const Job::Optimizer& optimizer, const RunLength& length, checkpoint::Progress& done);

// The length of the wsd schedule's fall.
job::RunPoint decay_length(const Job::Optimizer& optimizer);

}  // namespace strata::engine
