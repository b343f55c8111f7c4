#pragma once

#include <string>

#include "core/device.h"
#include "engine/job/job.h"
#include "engine/ranks.h"
#include "parallel/plan.h"

namespace strata {

// How much the arenas may take: the least of what the job allows and what the machine has. A device's memory
// is its rank's, and a host's is shared by the ranks on it.
class MemoryBudget {
 public:
  // From the machine's size alone, so the same on every run. Both keep references to `job` and `ranks`.
  static MemoryBudget of_totals(const Job& job, const DeviceInfo& device, Ranks& ranks);
  static MemoryBudget of_free(const Job& job, const DeviceInfo& device, Ranks& ranks);

  TierBytes tier_bytes() const { return {device_.bytes, host_.bytes}; }

  // Empty if every rank's arenas fit. Else a line for each limit that the first such rank passes, with the
  // bytes needed and available. All ranks call this, and get the same answer.
  std::string shortfall(const TierBytes& own_arenas) const;

 private:
  struct Limit {
    int64_t bytes = 0;
    int64_t is_the_jobs = 0;  // not the machine's. A whole word, as limits are sent
  };

  MemoryBudget(const Job& job, Ranks& ranks, bool shared, int64_t device_bytes, int64_t host_bytes);

  const Job& job_;
  Ranks& ranks_;
  bool shared_;  // the device tier is host memory too
  Limit device_, host_;
};

}  // namespace strata
