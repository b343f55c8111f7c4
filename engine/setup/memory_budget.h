#pragma once

#include <string>

#include "core/device.h"
#include "engine/job/job.h"
#include "parallel/plan.h"

namespace strata {

// How much the arenas may take: the least of what the job allows and what the machine has.
class MemoryBudget {
 public:
  // From the machine's size alone, so the same on every run.
  static MemoryBudget of_totals(const Job& job, const DeviceInfo& device);
  static MemoryBudget of_free(const Job& job, const DeviceInfo& device);

  TierBytes tier_bytes() const { return {device_.bytes, host_.bytes}; }
  bool holds(const TierBytes& arenas) const;

  // A line for each limit that is passed, with the bytes needed and available.
  std::string describe_shortfall(const TierBytes& arenas) const;

 private:
  struct Limit {
    int64_t bytes = 0;
    std::string source;  // completes "N bytes ..."
  };

  MemoryBudget(const Job& job, bool shared, int64_t device_bytes, int64_t host_bytes);
  int64_t host_need(const TierBytes& arenas) const;

  bool shared_;  // the device tier is host memory too
  Limit device_, host_;
};

}  // namespace strata
