#pragma once

// Private to this folder.

#include <atomic>
#include <memory>
#include <mutex>

#include "core/mpi/world.h"
#include "core/rank_group.h"

namespace strata::mpi {

// What all groups of one process share.
struct Session {
  WorldOptions options;
  std::atomic<bool> failed = false;

  // Any call of MPI may move any thread's messages. Holding this for each call that does not block orders
  // those bytes before their owner's next look at them, in a way that ThreadSanitizer can follow too.
  std::mutex calls;
};

void check(int status, const char* what);

std::unique_ptr<RankGroup> whole_job(Session& session);

}  // namespace strata::mpi
