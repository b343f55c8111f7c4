#include "engine/run_length.h"

#include <algorithm>
#include <cmath>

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

double measure(const checkpoint::Mark& mark, PointUnit unit) {
  STRATA_CHECK(unit != PointUnit::percent);
  return unit == PointUnit::epochs ? mark.epochs
                                   : static_cast<double>(unit == PointUnit::steps ? mark.steps : mark.tokens);
}

double format_1_tokens_per_sequence(const Job& job, const Samples& samples) {
  return job.data.packing ? static_cast<double>(job.data.sequence_length.value())
                          : samples.tokens_per_sequence();
}

RunLength::RunLength(const Job& job, const Samples& samples, const checkpoint::Progress& done,
                     std::vector<RunRecord::SkippedData> skipped_data)
    : order_(samples.order()),
      batch_(job.train.global_batch.value()),
      tokens_per_sequence_(done.format_1_pace ? format_1_tokens_per_sequence(job, samples)
                                              : samples.tokens_per_sequence()),
      skipped_data_(std::move(skipped_data)),
      budget_(job.train.steps.value_or(0)) {
  const auto batch = static_cast<double>(batch_);
  if (job.train.tokens) budget_ = {static_cast<double>(*job.train.tokens), PointUnit::tokens};
  double left = 0;  // sequences
  if (job.train.epochs) {
    const auto per_epoch = static_cast<double>(order_.sequences_per_epoch());
    const double sequences = std::max(1.0, std::round(*job.train.epochs * per_epoch));
    check_sequence_count(sequences);
    budget_ = {sequences / per_epoch, PointUnit::epochs};
    left = static_cast<double>(position_after(sequences, done.data_position) - done.data_position);
  } else {
    left = std::ceil(std::max(0.0, budget_.amount - measure(mark(done), budget_.unit)) /
                     per_step(budget_.unit)) *
           batch;
  }
  check_sequence_count(left);
  end_position_ = done.data_position + static_cast<int64_t>(left);

  // Skipped data shortens a number of epochs, and is made up for in a number of steps or tokens.
  int64_t position = done.data_position;
  for (const RunRecord::SkippedData& skipped : skipped_data_) {
    const int64_t landing = position + round_up(std::max<int64_t>(skipped.first - position, 0), batch_);
    if (landing >= std::min(skipped.end, end_position_)) continue;
    if (job.train.epochs) {
      left -= static_cast<double>(std::min(skipped.end, end_position_) - landing);
    } else {
      end_position_ += skipped.end - landing;
    }
    position = skipped.end;
  }
  steps_ = done.step + static_cast<int64_t>(std::ceil(left / batch));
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
  if (budget_.unit != PointUnit::tokens) return steps_;
  const double left = std::max(0.0, budget_.amount - static_cast<double>(done.tokens));
  return done.step + static_cast<int64_t>(std::ceil(left / per_step(PointUnit::tokens)));
}

bool RunLength::is_overshot(const checkpoint::Progress& done) const {
  return is_past(budget_, done.before) && is_past(budget_, mark(done));
}

Range RunLength::next_batch(const checkpoint::Progress& done) const {
  int64_t position = done.data_position;
  for (const RunRecord::SkippedData& skipped : skipped_data_) {
    if (position >= skipped.first) position = std::max(position, skipped.end);
  }
  return {position, budget_.unit == PointUnit::epochs ? std::min(batch_, end_position_ - position) : batch_};
}

void RunLength::advance(checkpoint::Progress& done, Range batch, int64_t tokens) const {
  done.before = mark(done);
  ++done.step;
  done.sequences += batch.count;
  done.data_position = batch.end();
  done.tokens = done.format_1_pace ? std::llround(static_cast<double>(done.sequences) * tokens_per_sequence_)
                                   : done.tokens + tokens;
  done.total_steps = steps(done);
}

checkpoint::Mark RunLength::mark(const checkpoint::Progress& done) const {
  return {done.step, done.tokens, order_.epochs(done.data_position)};
}

job::RunPoint RunLength::absolute(const job::RunPoint& point) const {
  if (point.unit != PointUnit::percent) return point;
  const double amount = budget_.amount * point.amount / 100;
  return {budget_.unit == PointUnit::steps ? std::ceil(amount * (1 - kRoundingSlack)) : amount, budget_.unit};
}

double RunLength::per_step(PointUnit unit) const {
  const auto batch = static_cast<double>(batch_);
  if (unit == PointUnit::epochs) return batch / static_cast<double>(order_.sequences_per_epoch());
  return unit == PointUnit::tokens ? batch * tokens_per_sequence_ : 1;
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
