#pragma once

// Private to this folder.

#include <atomic>
#include <memory>

#include "core/mpi/world.h"
#include "core/rank_group.h"

namespace strata::mpi {

// What all groups of one process share.
struct Session {
  WorldOptions options;
  std::atomic<bool> failed = false;
};

void check(int status, const char* what);

std::unique_ptr<RankGroup> whole_job(Session& session);

}  // namespace strata::mpi
