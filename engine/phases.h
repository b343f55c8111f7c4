#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "engine/pacing.h"
#include "engine/setup/defaults.h"
#include "engine/setup/prepared_job.h"

namespace strata::engine {

// A training job's phases, as one start of it sees them. A start takes the steps of one phase only: the next
// goes on from a checkpoint, with a plan of its own.
class Phases {
 public:
  // All ranks. Opens the samples of every phase. Keeps references to `settled` and to the checkpoint to go on
  // from, which may be null.
  Phases(SettledJob& settled, const checkpoint::Manifest* checkpoint, Ranks& ranks);

  int current() const { return current_; }
  const Job& job() const { return job_; }  // of the current phase
  Samples& samples() const { return *samples_[current_]; }

  // The checkpoint with the settings of its last step, if that was as large as the next will be. Else null.
  const checkpoint::Manifest* checkpoint_of_same_steps() const {
    return same_steps_ ? &*same_steps_ : nullptr;
  }

  // Whether a run with that order was in one of these phases.
  bool has_order(const checkpoint::DataOrder& order) const;

  Pacing pacing(const checkpoint::Progress& done) const;

  // All ranks. Refuses a phase that would get no step, or a later one that does not fit.
  void check(const Pacing& pacing, const PreparedJob& prepared, Ranks& ranks) const;

  void describe(const Pacing& pacing, Reporter& reporter) const;

  // A record of this start with the job's own values for the keys that phases change.
  Job as_asked(Job resolved) const;

  // The same without this phase's plan, which would bind the others.
  Job for_job_file(Job resolved) const;

 private:
  int64_t steps_before(const Pacing& pacing, int phase) const;

  const Job& whole_;
  int current_;
  Job job_;
  std::vector<std::unique_ptr<Samples>> samples_;
  std::optional<checkpoint::Manifest> same_steps_;
};

}  // namespace strata::engine
