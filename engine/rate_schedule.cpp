#include "engine/rate_schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace strata::engine {
namespace {

// All in one unit.
struct Fall {
  double at, warm, decay_length, end;
};

Fall fall_of(const Job::Optimizer& optimizer, const RunLength& length, const checkpoint::Progress& done) {
  const auto [budget, unit] = length.budget();
  const job::RunPoint decay = decay_length(optimizer);
  if (!done.format_1_pace)
    return {measure(done.before, unit), measure(done.warm, unit), length.in_budget_unit(decay), budget};
  // Such a run counts in steps, and includes the step itself.
  const auto steps = static_cast<double>(done.total_steps);
  return {static_cast<double>(done.step), static_cast<double>(done.warm.steps),
          decay.unit == job::RunPoint::Unit::steps ? decay.amount
                                                   : std::ceil(length.in_budget_unit(decay) / budget * steps),
          steps};
}

}  // namespace

double learning_rate(const Job::Optimizer& optimizer, const RunLength& length, checkpoint::Progress& done) {
  const double peak = optimizer.lr.value();
  if (const job::RunPoint warmup = length.absolute(optimizer.warmup_steps);
      !warmup.is_zero() && !length.is_past(warmup, done.before)) {
    done.warm = length.mark(done);
    return std::min(peak, peak * measure(done.warm, warmup.unit) / warmup.amount);
  }
  const job::RateSchedule schedule = optimizer.schedule.value();
  if (schedule == job::RateSchedule::constant) return peak;

  const Fall fall = fall_of(optimizer, length, done);
  const double start =
      schedule == job::RateSchedule::wsd ? std::max(fall.warm, fall.end - fall.decay_length) : fall.warm;
  if (fall.at <= start) return peak;
  const double share = (fall.at - start) / (fall.end - start);
  const double left =
      schedule == job::RateSchedule::cosine ? (1 + std::cos(std::numbers::pi * share)) / 2 : 1 - share;
  return optimizer.min_lr + (peak - optimizer.min_lr) * left;
}

job::RunPoint decay_length(const Job::Optimizer& optimizer) {
  return optimizer.decay_steps.value_or(job::RunPoint(10, job::RunPoint::Unit::percent));
}

}  // namespace strata::engine
