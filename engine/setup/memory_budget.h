#pragma once

#include <string>

#include "core/device.h"
#include "engine/job/job.h"
#include "engine/ranks.h"
#include "parallel/fill_tiers.h"

namespace strata {

// How much the arenas may take: the least of what the job allows and what the machine has. A device's memory
// is its rank's, and a host's memory and disk are shared by the ranks on it.
class MemoryBudget {
 public:
  // From the machine's size alone, so the same on every run. Both keep references to `job` and `ranks`.
  static MemoryBudget of_totals(const Job& job, const DeviceInfo& device, Ranks& ranks);
  static MemoryBudget of_free(const Job& job, const DeviceInfo& device, Ranks& ranks, int64_t held_bytes = 0);

  // What the rank's checkpoints take in shared memory. The `held_bytes` of earlier ones count as free.
  void reserve_for_checkpoints(int64_t bytes) { checkpoint_bytes_ = bytes; }

  // The NVMe tier has no limit until this is called.
  void limit_nvme(int64_t free_bytes) { nvme_.bytes = free_bytes; }

  TierBytes tier_bytes() const { return {device_.bytes, host_.bytes, nvme_.bytes}; }

  // Empty if every rank's arenas fit. Else a line for each tier of the first rank that is short, with the
  // bytes needed and available. All ranks call this, and get the same answer.
  std::string shortfall(const TierBytes& own_arenas) const;

  // By how many bytes these arenas pass the limits, over all ranks and tiers. All ranks call this.
  int64_t excess(const TierBytes& own_arenas) const;

  // As KEY=VALUE: the least budgets with which these arenas fit, for each of the job's own that they pass.
  // Empty if they pass one of the machine's limits. All ranks call this.
  std::string enough_for(const TierBytes& own_arenas) const;

  // These arenas, and an equal part of what all ranks of the host leave over. All ranks call this.
  Room room_beyond(const TierBytes& own_arenas) const;

 private:
  struct Limit {
    int64_t bytes = 0;
    int64_t machine_bytes = 0;  // more than `bytes` where the job sets the limit
  };

  // Of the rank on the device, and of all ranks of its host in the other tiers.
  struct Demand {
    TierBytes bytes;
    std::array<Limit, kTierCount> limits;
  };

  std::vector<Demand> demands(const TierBytes& own_arenas) const;

  MemoryBudget(const Job& job, Ranks& ranks, bool shared, int64_t device_bytes, int64_t host_bytes,
               int64_t process_bytes);

  const Job& job_;
  Ranks& ranks_;
  bool shared_;  // the device tier is host memory too
  int64_t process_bytes_;
  int64_t checkpoint_bytes_ = 0;
  Limit device_, host_, nvme_ = {INT64_MAX, 0};
};

// What this process is expected to take beside its arenas: what it has now, and a little for data and the
// export.
int64_t expected_process_bytes();

}  // namespace strata
