#include "engine/run_length.h"

#include <algorithm>
#include <cmath>

#include "job/phases.h"

namespace strata::engine {
namespace {

using PointUnit = job::RunPoint::Unit;

constexpr double kMostSequences = 0x1p52;
constexpr double kRoundingSlack = 1e-12;  // 0.1 epochs and 3% have no exact binary form

void check_sequence_count(double sequences) {
  if (std::abs(sequences) > kMostSequences)
    throw InputError("The job trains on {:.3g} sequences, and the limit is 2^52.", sequences);
}

}  // namespace

double format_1_tokens_per_sequence(const Job& job, const Samples& samples) {
  return job.data.packing ? static_cast<double>(job.data.sequence_length.value())
                          : samples.tokens_per_sequence();
}

RunLength::RunLength(const Job& job, const SampleOrder& order, Pacing pacing,
                     const checkpoint::Progress& done, std::vector<RunRecord::SkippedData> skipped_data)
    : order_(order),
      pacing_(std::move(pacing)),
      phase_(pacing_.phases().at(phase_after(done, job))),
      skipped_data_(std::move(skipped_data)),
      budget_(budget_of(job)) {
  double left = 0;  // sequences
  if (job.train.epochs) {
    const auto per_epoch = static_cast<double>(order_.sequences_per_epoch());
    const double sequences = std::max(1.0, std::round(*job.train.epochs * per_epoch));
    check_sequence_count(sequences);
    budget_ = {sequences / per_epoch, PointUnit::epochs};
    left = static_cast<double>(position_after(sequences, done.data_position) - done.data_position);
  } else {
    left = pacing_.estimate(mark(done), budget_).sequences;
    check_sequence_count(left);
    if (const size_t phase = phase_after(done, job); phase < job.data.phases.size())
      left = std::min(left, pacing_.estimate(mark(done), job.data.phases[phase].from).sequences);
  }
  check_sequence_count(left);
  end_position_ = done.data_position + static_cast<int64_t>(left);

  // Skipped data shortens a number of epochs, and is made up for in a number of steps or tokens.
  int64_t position = done.data_position;
  for (const RunRecord::SkippedData& skipped : skipped_data_) {
    const int64_t landing = position + round_up(std::max<int64_t>(skipped.first - position, 0), phase_.batch);
    if (landing >= std::min(skipped.end, end_position_)) continue;
    if (job.train.epochs) {
      left -= static_cast<double>(std::min(skipped.end, end_position_) - landing);
    } else {
      end_position_ += skipped.end - landing;
    }
    position = skipped.end;
  }
  steps_ = done.step + static_cast<int64_t>(std::ceil(left / static_cast<double>(phase_.batch)));
}

// The first position, from `from` on, before which the run has come so far.
int64_t RunLength::position_after(double sequences, int64_t from) const {
  int64_t low = from, high = from + static_cast<int64_t>(kMostSequences);
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    if (order_.progress(middle) >= sequences - 1e-6) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

int64_t RunLength::steps(const checkpoint::Progress& done) const {
  if (budget_.unit != PointUnit::epochs) return pacing_.estimate(mark(done), budget_).mark.steps;
  if (pacing_.is_even()) return steps_;
  const int64_t left = end_position_ - next_batch(done).first;
  if (left <= 0) return done.step;
  const double end = mark(done).epochs + static_cast<double>(left) * phase_.per_sequence(PointUnit::epochs);
  return std::max(done.step + 1, pacing_.estimate(mark(done), {end, PointUnit::epochs}).mark.steps);
}

bool RunLength::is_overshot(const checkpoint::Progress& done) const {
  return is_past(budget_, done.before) && is_past(budget_, mark(done));
}

Range RunLength::next_batch(const checkpoint::Progress& done) const {
  int64_t position = done.data_position;
  for (const RunRecord::SkippedData& skipped : skipped_data_) {
    if (position >= skipped.first) position = std::max(position, skipped.end);
  }
  const int64_t batch = pacing_.batch_after({done.step, done.tokens, done.epochs});
  return {position, budget_.unit == PointUnit::epochs ? std::min(batch, end_position_ - position) : batch};
}

void RunLength::advance(checkpoint::Progress& done, Range batch, int64_t tokens) const {
  done.before = mark(done);
  ++done.step;
  done.sequences += batch.count;
  done.data_position = batch.end();
  done.tokens = done.format_1_pace
                    ? std::llround(static_cast<double>(done.sequences) * phase_.tokens_per_sequence)
                    : done.tokens + tokens;
  done.epochs = std::max(done.epochs, mark(done).epochs);
  done.total_steps = steps(done);
}

checkpoint::Mark RunLength::mark(const checkpoint::Progress& done) const {
  return {done.step, done.tokens, order_.epochs(done.data_position)};
}

double RunLength::per_step(PointUnit unit) const {
  const Pacing::Phase& last = pacing_.phases().back();
  const auto batch = static_cast<double>(last.batch);
  if (unit == PointUnit::epochs) return batch / static_cast<double>(last.sequences_per_epoch);
  return unit == PointUnit::tokens ? batch * last.tokens_per_sequence : 1;
}

double RunLength::in_budget_unit(const job::RunPoint& distance) const {
  const auto [amount, unit] = absolute(distance);
  return unit == budget_.unit ? amount : amount / per_step(unit) * per_step(budget_.unit);
}

// A share is not rounded to steps here, or its multiples would drift.
double RunLength::times_reached(const job::RunPoint& interval, const checkpoint::Mark& mark) const {
  if (interval.is_zero()) return 0;
  const bool is_share = interval.unit == PointUnit::percent;
  const double times = is_share ? measure(mark, budget_.unit) / budget_.amount * 100 / interval.amount
                                : measure(mark, interval.unit) / interval.amount;
  return std::floor(is_share || interval.unit == PointUnit::epochs ? times * (1 + kRoundingSlack) : times);
}

bool RunLength::has_just_reached(const job::RunPoint& point, const checkpoint::Progress& done) const {
  return !is_past(point, done.before) && is_past(point, mark(done));
}

bool RunLength::is_due(const job::RunPoint& interval, const checkpoint::Progress& done) const {
  return !interval.is_zero() && times_reached(interval, mark(done)) > times_reached(interval, done.before);
}

}  // namespace strata::engine
