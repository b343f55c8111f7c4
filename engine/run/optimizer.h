#pragma once

// The host's part of AdamW: the rate, and the numbers that the update kernel takes.

#include <cstdint>

#include "core/ops.h"
#include "engine/job/job.h"

namespace strata {

// For a step from 1 to total_steps. A falling schedule reaches min_lr at the last.
double learning_rate(const Job::Optimizer& optimizer, int64_t step, int64_t total_steps);

// The length of the wsd schedule's fall.
int64_t decay_steps(const Job::Optimizer& optimizer, int64_t total_steps);

// For the update with this number, counted from 1 and leaving out skipped steps.
ops::AdamWCoefficients adamw_coefficients(const Job::Optimizer& optimizer, double rate, double gradient_norm,
                                          int64_t update_number);

}  // namespace strata
