#pragma once

#include <string>

#include "core/ranks.h"
#include "engine/environment.h"
#include "job/job.h"

namespace strata::engine {

// Hears requests to save and stop: a signal to any rank, the calling program, a STOP file in the run folder,
// and train.time_limit.
class StopRequests {
 public:
  // Keeps references to `job` and `ranks`.
  StopRequests(const Job& job, const Environment& environment, Ranks& ranks);

  // All ranks. What has asked, such as "SIGUSR1 to rank 3", or "". The time limit asks once it is nearer than
  // `next_seconds`, and not without them, so that every start takes a step.
  std::string agree(std::optional<double> next_seconds);

  // All ranks. For the step of train.stop_after: whether a failure has kept the run from stopping there.
  bool owes_stop(int64_t step);

  // Once the checkpoint is safe, so that the next start goes on.
  void acknowledge() const;

 private:
  const Job& job_;
  Ranks& ranks_;
  StopSignal* signal_;
  std::function<bool()> should_stop_;
};

}  // namespace strata::engine
