#pragma once

#include <atomic>
#include <filesystem>
#include <optional>

#include "core/device.h"
#include "core/io/file_system.h"
#include "core/io/system_calls.h"
#include "core/mpi/world.h"
#include "models/files/hub.h"
#include "strata/family.h"

namespace strata::engine {

// How a signal handler asks training to save and stop.
struct StopSignal {
  std::atomic<int> number = 0;
  std::atomic<bool> is_heard = false;  // since the steps began
};

// Why a job cannot use its run folder.
enum class FolderFault : uint8_t { busy, lost };

// What the engine takes from outside the job.
struct Environment {
  models::HubSettings hub;
  std::filesystem::path cache_folder;  // for tokenized data
  std::string cache_limit;             // STRATA_CACHE_LIMIT, as it is written
  Device* device = nullptr;            // an open device to run on, in place of the one the job names
  World* world = nullptr;  // the job's ranks, all of which make the same call; null: this process alone
  bool bound_by_mpirun = false;
  bool is_launched = false;  // by `strata launch`, under which a run may change its plan
  std::filesystem::path shared_memory_folder = "/dev/shm";
  StopSignal* stop_signal = nullptr;
  std::function<bool()> should_stop;  // optional
  std::vector<Family> families;       // besides the built-in ones

  // Optional. Called on the rank that meets the fault, before the error ends the job.
  std::function<void(FolderFault)> on_folder_fault;

  // For tests: random pauses in the host's threads, and faults in the NVMe store and in checkpoints.
  std::optional<uint64_t> disturbance_seed;
  SystemCalls* system_calls = nullptr;
  FileSystem* file_system = nullptr;
  std::optional<int64_t> shard_bytes;  // and smaller files in an export

  // The cache is STRATA_CACHE, else XDG_CACHE_HOME/strata, else ~/.cache/strata.
  static Environment from_process();
};

}  // namespace strata::engine
