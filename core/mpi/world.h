#pragma once

// All the processes of a job.

#include <cstdint>
#include <memory>
#include <vector>

#include "core/rank_group.h"
#include "core/vitals.h"

namespace strata {

// How this process was started.
struct Launch {
  bool by_launcher = false;  // by mpirun, or by an srun that speaks to MPI
  bool by_prrte = false;     // as by the mpirun of Open MPI 5
  int launcher_ranks = 0;    // that the launcher started, if it tells
  int slurm_tasks = 0;       // in its step, if srun started it
  int torchrun_ranks = 0;

  static Launch from_process();
};

struct WorldOptions {
  double timeout_seconds = 600;

  // Longer messages go in pieces, each of which counts as progress. At most 1 GiB, since MPI counts in ints.
  int64_t piece_bytes = int64_t{4} << 20;

  std::shared_ptr<Vitals> vitals = std::make_shared<Vitals>();
};

// A rank's sign of life.
struct Beat {
  int32_t rank = 0;
  bool waits_for_others = false;
  bool only_computes = false;  // as in Vitals
  bool calls_roll = false;     // the job is in trouble, so every rank is to report to the first
  uint64_t progress = 0;       // of its subtree
  double silent_seconds = 0;   // in a beat that another rank passes on
  char doing[200] = {};
};

// Groups and communicators must not outlive it. Its destructor waits for the other ranks, unless
// communication has failed or an exception is on its way.
class World {
 public:
  virtual ~World() = default;

  virtual RankGroup& ranks() = 0;

  // Among the ranks on this host. The local rank chooses the GPU.
  virtual int local_rank() const = 0;

  // The same number on ranks that share a host, and only on those.
  virtual int host() const = 0;

  virtual Vitals& vitals() = 0;

  // These two never wait, and are for one thread, beside all other calls. A beat is dropped if the peer has
  // not taken the last one about the same rank.
  virtual void send_beat(const Beat& beat, int peer) = 0;
  virtual std::vector<Beat> receive_beats() = 0;

  // Ends every rank. After an error that the others may not share, report it and call this before destroying
  // any stream, which would wait for them until the timeout.
  [[noreturn]] virtual void abort(int exit_status) = 0;
};

// Starts MPI, which a process can do once. Without a launcher the world is this process, and MPI is left
// alone.
std::unique_ptr<World> open_world(const Launch& launch, const WorldOptions& options);

}  // namespace strata
