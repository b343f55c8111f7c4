#pragma once

// The host's part of AdamW: the numbers that the update kernel takes.

#include <cstdint>

#include "core/ops.h"
#include "job/job.h"

namespace strata {

// For the update with this number, counted from 1 and leaving out skipped steps.
ops::AdamWCoefficients adamw_coefficients(const Job::Optimizer& optimizer, double rate, double gradient_norm,
                                          int64_t update_number);

}  // namespace strata
