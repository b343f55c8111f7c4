#pragma once

#include "engine/setup/prepared_job.h"

namespace strata::engine {

// After training: reports the simulated step of the plan that ran, beside the measured one. All ranks call
// this.
void report_step_time(PreparedJob& prepared, Ranks& ranks);

}  // namespace strata::engine
