#pragma once

// How large a run's steps are, through its batch ramp and its phases.

#include <optional>
#include <vector>

#include "checkpoint/manifest.h"
#include "job/job.h"

namespace strata::engine {

// The mark's steps, tokens or epochs.
double measure(const checkpoint::Mark& mark, job::RunPoint::Unit unit);

// The point in steps, tokens or epochs: a share becomes so much of the budget.
job::RunPoint absolute(const job::RunPoint& point, const job::RunPoint& budget);

// Of the step that follows the mark. The job's own data is phase 0.
int phase_after(const checkpoint::Mark& mark, const Job& job);
inline int phase_after(const checkpoint::Progress& done, const Job& job) {
  return phase_after(checkpoint::Mark{done.step, done.tokens, done.epochs}, job);
}

class Pacing {
 public:
  struct Phase {
    int64_t batch = 0;
    double tokens_per_sequence = 0;  // on average
    int64_t sequences_per_epoch = 0;

    double per_sequence(job::RunPoint::Unit unit) const;  // of tokens or epochs
  };

  struct Estimate {
    checkpoint::Mark mark;
    double sequences = 0;  // on the way
  };

  // Keeps a reference to `job`.
  Pacing(const Job& job, std::vector<Phase> phases) : job_(job), phases_(std::move(phases)) {}

  bool is_even() const { return phases_.size() == 1 && !job_.train.batch_ramp; }
  const std::vector<Phase>& phases() const { return phases_; }

  // The sequences of the step that follows the mark.
  int64_t batch_after(const checkpoint::Mark& mark) const;

  // Where the run will first have reached the point, if every sequence has the average of tokens.
  Estimate estimate(const checkpoint::Mark& now, const job::RunPoint& point) const;

 private:
  std::optional<job::RunPoint> next_rise(const checkpoint::Mark& mark) const;

  const Job& job_;
  std::vector<Phase> phases_;
};

}  // namespace strata::engine
