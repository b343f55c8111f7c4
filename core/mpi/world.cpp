#include "core/mpi/world.h"

#include <mpi.h>

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <map>

#include "core/error.h"
#include "core/mpi/mpi_group.h"

namespace strata {
namespace {

class LoneWorld final : public World {
 public:
  explicit LoneWorld(const WorldOptions& options)
      : ranks_(lone_rank(options.timeout_seconds)), vitals_(options.vitals) {}

  RankGroup& ranks() override { return *ranks_; }
  int local_rank() const override { return 0; }
  int host() const override { return 0; }
  Vitals& vitals() override { return *vitals_; }
  void send_beat(const Beat& /*beat*/, int /*peer*/) override {}
  std::vector<Beat> receive_beats() override { return {}; }

  [[noreturn]] void abort(int exit_status) override {
    std::fflush(nullptr);
    std::_Exit(exit_status);
  }

 private:
  std::unique_ptr<RankGroup> ranks_;
  std::shared_ptr<Vitals> vitals_;
};

class MpiWorld final : public World {
 public:
  explicit MpiWorld(const WorldOptions& options) : session_{options} {
    STRATA_CHECK(options.piece_bytes > 0 && options.piece_bytes <= int64_t{1} << 30);
    int level = MPI_THREAD_SINGLE;
    mpi::check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level), "MPI_Init_thread");
    if (level != MPI_THREAD_MULTIPLE) {
      throw InputError("This MPI library does not grant MPI_THREAD_MULTIPLE. Use Open MPI 4 or newer.");
    }
    // Every communicator made from this one inherits the handler.
    mpi::check(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");

    MPI_Comm host = MPI_COMM_NULL;
    mpi::check(MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host),
               "MPI_Comm_split_type");
    MPI_Comm_rank(host, &local_rank_);
    MPI_Comm_rank(MPI_COMM_WORLD, &host_);
    mpi::check(MPI_Bcast(&host_, 1, MPI_INT, 0, host), "MPI_Bcast");
    MPI_Comm_free(&host);
    ranks_ = mpi::whole_job(session_);
    mpi::check(MPI_Comm_dup(MPI_COMM_WORLD, &beats_), "MPI_Comm_dup");
    MPI_Comm_set_name(beats_, "heartbeats");
  }

  // MPI_Finalize waits for every rank with no deadline. A rank that exits without it ends the job instead.
  ~MpiWorld() override {
    if (session_.failed || std::uncaught_exceptions() > 0) return;
    try {
      ranks_->barrier();
    } catch (const Error&) {
      return;
    }
    ranks_.reset();
    for (auto& [route, sent] : sent_) {
      if (sent.request != MPI_REQUEST_NULL) MPI_Request_free(&sent.request);
    }
    MPI_Finalize();
  }

  RankGroup& ranks() override { return *ranks_; }
  int local_rank() const override { return local_rank_; }
  int host() const override { return host_; }
  Vitals& vitals() override { return *session_.options.vitals; }

  // A failure here shows as silence.
  void send_beat(const Beat& beat, int peer) override {
    const std::lock_guard lock(session_.calls);
    SentBeat& sent = sent_[{beat.rank, peer}];
    int is_done = 0;
    if (MPI_Test(&sent.request, &is_done, MPI_STATUS_IGNORE) != MPI_SUCCESS || is_done == 0) return;
    sent.beat = beat;
    MPI_Isend(&sent.beat, sizeof beat, MPI_BYTE, peer, 0, beats_, &sent.request);
  }

  std::vector<Beat> receive_beats() override {
    const std::lock_guard lock(session_.calls);
    // A probe that finds nothing may itself bring a message in.
    std::vector<Beat> beats;
    for (int misses = 0; misses < kProbes;) {
      int has_come = 0;
      MPI_Message message = MPI_MESSAGE_NULL;
      MPI_Improbe(MPI_ANY_SOURCE, 0, beats_, &has_come, &message, MPI_STATUS_IGNORE);
      misses = has_come != 0 ? 0 : misses + 1;
      if (has_come != 0)
        MPI_Mrecv(&beats.emplace_back(), sizeof(Beat), MPI_BYTE, &message, MPI_STATUS_IGNORE);
    }
    return beats;
  }

  [[noreturn]] void abort(int exit_status) override {
    std::fflush(nullptr);
    MPI_Abort(MPI_COMM_WORLD, exit_status);
    std::_Exit(exit_status);
  }

 private:
  static constexpr int kProbes = 16;

  struct SentBeat {
    Beat beat;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  mpi::Session session_;
  MPI_Comm beats_ = MPI_COMM_NULL;
  std::map<std::pair<int, int>, SentBeat> sent_;  // by whose it is, and the receiver
  std::unique_ptr<RankGroup> ranks_;
  int local_rank_ = 0;
  int host_ = 0;
};

// 0 if the variable is not set.
int64_t number_in(const char* variable) {
  const char* text = std::getenv(variable);
  return text != nullptr ? std::strtoll(text, nullptr, 10) : 0;
}

// Such as "Open MPI v4.1.4".
std::string library_version() {
  std::string text(MPI_MAX_LIBRARY_VERSION_STRING, '\0');
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  text.resize(length);
  return text.substr(0, text.find_first_of(",\n"));
}

int64_t count_slurm_tasks() {
  // mpirun starts its daemons with srun, so its ranks inherit a count that is not theirs.
  if (std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr) return 0;
  if (const int64_t tasks = number_in("SLURM_STEP_NUM_TASKS"); tasks > 0) return tasks;
  // A batch script sees its allocation's SLURM_NTASKS too, but is in no ordinary step. Special steps have ids
  // just below 2^32.
  constexpr int64_t kFirstSpecialStep = 0xfffffff0;
  const int64_t step = number_in("SLURM_STEP_ID");
  return std::getenv("SLURM_STEP_ID") != nullptr && step >= 0 && step < kFirstSpecialStep
             ? number_in("SLURM_NTASKS")
             : 0;
}

}  // namespace

Launch Launch::from_process() {
  Launch launch;
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK"}) {
    launch.by_launcher = launch.by_launcher || std::getenv(name) != nullptr;
  }
  // Open MPI's, MVAPICH's, and that of the other launchers of MPICH's kind. The innermost launcher comes
  // first.
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMI_SIZE"}) {
    if (launch.launcher_ranks == 0) launch.launcher_ranks = static_cast<int>(number_in(name));
  }
  launch.by_prrte = std::getenv("PRTE_LAUNCHED") != nullptr;
  launch.slurm_tasks = static_cast<int>(count_slurm_tasks());
  if (std::getenv("LOCAL_RANK") != nullptr) launch.torchrun_ranks = static_cast<int>(number_in("WORLD_SIZE"));
  return launch;
}

std::unique_ptr<World> open_world(const Launch& launch, const WorldOptions& options) {
  std::unique_ptr<World> world;
  if (launch.by_launcher) {
    world = std::make_unique<MpiWorld>(options);
  } else {
    world = std::make_unique<LoneWorld>(options);
  }
  if (launch.slurm_tasks > 1 && world->ranks().size() == 1) {
    throw InputError(
        "srun started {} tasks, but each is a job of one rank. Use `srun --mpi=pmix`, or mpirun inside the "
        "allocation.",
        launch.slurm_tasks);
  }
  if (launch.torchrun_ranks > 1 && world->ranks().size() == 1) {
    throw InputError(
        "torchrun started {0} processes, but each is a job of one rank. Use `mpirun -np {0}` instead.",
        launch.torchrun_ranks);
  }
  // An MPI library that does not understand its launcher starts each process as a job of its own.
  if (launch.launcher_ranks > 0 && launch.launcher_ranks != world->ranks().size()) {
    throw InputError(
        "The launcher started {} ranks, but MPI counts {}, so mpirun belongs to another MPI than the library "
        "that Strata has loaded: {}. Start the job with that one's mpirun.",
        launch.launcher_ranks, world->ranks().size(), library_version());
  }
  return world;
}

}  // namespace strata
