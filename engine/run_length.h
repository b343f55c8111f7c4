#pragma once

#include "checkpoint/manifest.h"
#include "engine/folder/run_record.h"
#include "engine/pacing.h"
#include "engine/setup/samples.h"

namespace strata::engine {

// How long a run is, seen from some step of it, and where its points lie. Its budget is in steps, tokens or
// epochs. Only with epochs can the last step be short.
class RunLength {
 public:
  // Keeps references to the first two. `job` has its batch and sequence length settled, and `order` is that
  // of the phase that follows `done`.
  RunLength(const Job& job, const SampleOrder& order, Pacing pacing, const checkpoint::Progress& done,
            std::vector<RunRecord::SkippedData> skipped_data);

  const job::RunPoint& budget() const { return budget_; }
  const Pacing& pacing() const { return pacing_; }
  const std::vector<RunRecord::SkippedData>& skipped_data() const { return skipped_data_; }

  // In all. For a budget of tokens, or of epochs in uneven steps, it is an estimate, which is exact once the
  // budget is met.
  int64_t steps(const checkpoint::Progress& done) const;
  int64_t end_position() const { return end_position_; }  // of this phase in the data; likewise

  // Whether the budget was met before the latest step, as when the job has been shortened.
  bool is_overshot(const checkpoint::Progress& done) const;

  // The samples of the next step.
  Range next_batch(const checkpoint::Progress& done) const;

  // Counts a step with those samples, which hold so many tokens.
  void advance(checkpoint::Progress& done, Range batch, int64_t tokens) const;

  checkpoint::Mark mark(const checkpoint::Progress& done) const;

  // The point in steps, tokens or epochs: a share becomes so much of the budget.
  job::RunPoint absolute(const job::RunPoint& point) const { return engine::absolute(point, budget_); }

  // About how much of the budget lies between two points that are this far apart, in the run's last steps.
  double in_budget_unit(const job::RunPoint& distance) const;

  // Whether the latest step is the one that reached the point, or a multiple of the interval. Never for 0.
  bool has_just_reached(const job::RunPoint& point, const checkpoint::Progress& done) const;
  bool is_due(const job::RunPoint& interval, const checkpoint::Progress& done) const;

  bool is_past(const job::RunPoint& point, const checkpoint::Mark& mark) const {
    return times_reached(point, mark) > 0;
  }

 private:
  double times_reached(const job::RunPoint& interval, const checkpoint::Mark& mark) const;
  double per_step(job::RunPoint::Unit unit) const;
  int64_t position_after(double sequences, int64_t from) const;

  const SampleOrder& order_;
  Pacing pacing_;
  const Pacing::Phase phase_;
  std::vector<RunRecord::SkippedData> skipped_data_;
  job::RunPoint budget_;
  int64_t steps_ = 0;
  int64_t end_position_ = 0;
};

// A run that began in checkpoint format 1 takes every packed sequence to be full.
double format_1_tokens_per_sequence(const Job& job, const Samples& samples);

}  // namespace strata::engine
