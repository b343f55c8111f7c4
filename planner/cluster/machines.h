#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/device.h"
#include "core/ranks.h"
#include "job/job.h"
#include "offload/store.h"
#include "planner/cluster/cluster.h"

namespace strata::planner {

// The cluster that a job's running ranks make. All ranks make the same calls, and get the same answers.
class Machines {
 public:
  enum class Effort : uint8_t { brief, full };

  // `store` has the folders that the job would offload to. Keeps a reference to `ranks`.
  Machines(const DeviceInfo& device, int threads, const Job::Memory& budgets, offload::StoreOptions store,
           const std::filesystem::path& cache_folder, Ranks& ranks);

  Ranks& ranks() const { return ranks_; }
  const offload::StoreOptions& store() const { return store_; }

  // Known at once, and without rates.
  const Cluster& sizes() const { return sizes_; }

  // The same, with the rates of the stored profile, or else of a brief new one.
  const Cluster& profile(Device& device);

  // Has `profile` give this one, which was made from an earlier answer of it.
  void replace_profile(Cluster cluster) { profile_ = std::move(cluster); }

  // A cluster file. It is stored in the first rank's cache, so that later jobs here get the same plans.
  Cluster measure(Device& device, Effort effort);

 private:
  Disk measure_own_disk(Device& device, Effort effort);
  Cluster stored_profile(Device& device);

  Ranks& ranks_;
  int threads_;
  offload::StoreOptions store_;
  std::vector<std::vector<int>> hosts_;  // the ranks of each
  Cluster sizes_;                        // with a group for each host
  std::optional<Cluster> profile_;
  // A profile holds for any hosts with this hardware, unless it has found that they are in several sites.
  std::filesystem::path profile_path_, profile_of_sites_path_;
};

}  // namespace strata::planner
