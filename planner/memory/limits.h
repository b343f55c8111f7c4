#pragma once

// How much memory a job may take. A device's memory is its rank's, and a host's memory and disk are shared by
// the ranks on it.

#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include "core/device.h"
#include "core/ranks.h"
#include "job/job.h"
#include "offload/fill_tiers.h"
#include "planner/cluster/cluster.h"
#include "planner/memory/communicators.h"
#include "planner/memory/footprint.h"

namespace strata::planner {

// What a process takes on the host beside its programs and arenas: code, the tokenizer and thread stacks.
constexpr int64_t kProcessBytes = int64_t{32} << 20;

// What the driver and the libraries take of a GPU, in a job of so many replicas.
int64_t reserved_device_bytes(const Card& card, int ranks);

// What this process will take: what it has now, and a little for data and the export.
int64_t expected_process_bytes();

// What a GPU has for the arenas, once communicators have taken `communicator_bytes` since it was opened.
int64_t free_for_arenas(const Device& device, int64_t communicator_bytes);

// Of one rank. INT64_MAX is no limit, and an NVMe tier of 0 bytes is a node without a disk.
struct RankLimits {
  TierBytes machine = {};
  TierBytes allowed = {};     // less than that where the job has a budget
  int64_t reserve_bytes = 0;  // on the host, in case the process takes more than kProcessBytes
  int node = 0;
  bool shares_host_memory = false;

  // From the machine's size alone, so the same on every run.
  static RankLimits of_size(const Worker& worker, const Communicators& communicators);
  // From what is free now. `held_bytes` of the host, which the job's earlier checkpoints take, count as free.
  static RankLimits of_free(const Worker& worker, int64_t device_bytes, int64_t held_bytes);
};

// What a rank needs of its device, and all ranks of its node of the other tiers, against their limits.
struct Usage {
  int rank = 0;
  TierBytes needed = {};
  RankLimits limits;
  int64_t run_folder_bytes = 0;  // among those needed on disk

  double fullness() const;  // of the fullest tier
  bool is_short_of(Tier tier) const {
    return needed[static_cast<int>(tier)] > limits.allowed[static_cast<int>(tier)];
  }
  bool fits() const { return std::ranges::equal(needed, limits.allowed, std::less_equal()); }

  // A line for each tier, with the bytes needed and available.
  std::string table(const Job& job) const;
};

// In all methods, `footprints` has one for each of `ranks`.
struct MemoryLimits {
  std::vector<RankLimits> ranks;
  int64_t run_folder_bytes = 0;  // on the first rank's disk, beside what is offloaded there

  // If set, `ranks` has only this process's, and all of those ranks make the same calls.
  Ranks* running = nullptr;

  bool on_any_rank(bool own) const { return running != nullptr ? running->group().max(own) : own; }

  std::vector<Usage> usages(std::span<const TierBytes> footprints) const;      // of `ranks`
  std::vector<Usage> all_usages(std::span<const TierBytes> footprints) const;  // of the job's
  Usage fullest(std::span<const TierBytes> footprints) const;

  // The same for footprints in which all that may go to disk is there, though some will fit in memory.
  // `pinned` is empty, or has footprints whose bytes on disk must stay there.
  Usage fullest_once_filled(std::span<const TierBytes> footprints, std::span<const TierBytes> pinned) const;

  // The footprint of one of `ranks`, and an equal part of what all ranks of its host leave over.
  offload::MemoryLimit share_of(int rank, std::span<const TierBytes> footprints) const;
};

}  // namespace strata::planner
