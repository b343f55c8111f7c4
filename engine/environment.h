#pragma once

#include <filesystem>

#include "core/device.h"
#include "core/mpi/world.h"
#include "models/files/hub.h"

namespace strata {

// What the engine takes from outside the job.
struct Environment {
  HubSettings hub;
  std::filesystem::path cache_folder;  // for tokenized data
  Device* device = nullptr;            // an open device to run on, in place of the one the job names
  World* world = nullptr;  // the job's ranks, all of which make the same call; null: this process alone
  bool bound_by_mpirun = false;

  // The cache is STRATA_CACHE, else XDG_CACHE_HOME/strata, else ~/.cache/strata.
  static Environment from_process();
};

}  // namespace strata
