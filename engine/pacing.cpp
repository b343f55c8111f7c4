#include "engine/pacing.h"

#include <algorithm>
#include <cmath>

#include "job/phases.h"

namespace strata::engine {
namespace {

using job::RunPoint;

constexpr double kSlack = 1e-12;  // 0.1 epochs and 3% have no exact binary form
constexpr double kMostCount = 0x1p62;

bool has_reached(const checkpoint::Mark& mark, const RunPoint& point) {
  return measure(mark, point.unit) * (point.unit == RunPoint::Unit::epochs ? 1 + kSlack : 1) >= point.amount;
}

}  // namespace

double measure(const checkpoint::Mark& mark, RunPoint::Unit unit) {
  STRATA_CHECK(unit != RunPoint::Unit::percent);
  return unit == RunPoint::Unit::epochs
             ? mark.epochs
             : static_cast<double>(unit == RunPoint::Unit::steps ? mark.steps : mark.tokens);
}

RunPoint absolute(const RunPoint& point, const RunPoint& budget) {
  if (point.unit != RunPoint::Unit::percent) return point;
  const double amount = budget.amount * point.amount / 100;
  return {budget.unit == RunPoint::Unit::steps ? std::ceil(amount * (1 - kSlack)) : amount, budget.unit};
}

int phase_after(const checkpoint::Mark& mark, const Job& job) {
  int phase = static_cast<int>(job.data.phases.size());
  while (phase > 0 && !has_reached(mark, absolute(job.data.phases[phase - 1].from, budget_of(job)))) --phase;
  return phase;
}

double Pacing::Phase::per_sequence(RunPoint::Unit unit) const {
  return unit == RunPoint::Unit::epochs ? 1 / static_cast<double>(sequences_per_epoch) : tokens_per_sequence;
}

// A ramp rises by its first batch at a time, so that replicas that divide that one stay evenly loaded.
int64_t Pacing::batch_after(const checkpoint::Mark& mark) const {
  const int64_t full = phases_[phase_after(mark, job_)].batch;
  if (!job_.train.batch_ramp) return full;
  const int64_t first = job_.train.batch_ramp->from;
  const RunPoint until = absolute(job_.train.batch_ramp->until, budget_of(job_));
  if (first >= full || has_reached(mark, until)) return full;
  const double gain = static_cast<double>(full - first) * measure(mark, until.unit) / until.amount;
  return first + static_cast<int64_t>(gain) / first * first;
}

std::optional<RunPoint> Pacing::next_rise(const checkpoint::Mark& mark) const {
  const int64_t full = phases_[phase_after(mark, job_)].batch, batch = batch_after(mark);
  if (batch == full) return std::nullopt;
  RunPoint rise = absolute(job_.train.batch_ramp->until, budget_of(job_));
  rise.amount *=
      std::min(1.0, static_cast<double>(batch) / static_cast<double>(full - job_.train.batch_ramp->from));
  return rise;
}

Pacing::Estimate Pacing::estimate(const checkpoint::Mark& now, const RunPoint& point) const {
  const RunPoint goal = absolute(point, budget_of(job_));
  Estimate reached = {now};
  for (checkpoint::Mark& mark = reached.mark; !has_reached(mark, goal);) {
    const size_t number = phase_after(mark, job_);
    const Phase& phase = phases_[number];
    const auto batch = static_cast<double>(batch_after(mark));
    const auto steps_to = [&](const RunPoint& change) {
      const double per_step =
          change.unit == RunPoint::Unit::steps ? 1 : batch * phase.per_sequence(change.unit);
      const double steps = (change.amount - measure(mark, change.unit)) / per_step;
      return std::max(1.0, std::ceil(change.unit == RunPoint::Unit::epochs ? steps - 1e-6 : steps));
    };
    const double all = steps_to(goal);
    double steps = all;
    if (number < job_.data.phases.size())
      steps = std::min(steps, steps_to(absolute(job_.data.phases[number].from, budget_of(job_))));
    if (const std::optional<RunPoint> rise = next_rise(mark)) steps = std::min(steps, steps_to(*rise));

    const auto after = [](int64_t count, double more) {
      return std::llround(std::min(kMostCount, static_cast<double>(count) + more));
    };
    reached.sequences += steps * batch;
    mark = {after(mark.steps, steps), after(mark.tokens, steps * batch * phase.tokens_per_sequence),
            mark.epochs + steps * batch * phase.per_sequence(RunPoint::Unit::epochs)};
    if (steps == all) break;
  }
  return reached;
}

}  // namespace strata::engine
