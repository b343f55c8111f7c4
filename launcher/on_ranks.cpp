#include "launcher/on_ranks.h"

#include <sys/resource.h>

#include <algorithm>
#include <iostream>
#include <limits>

#include "core/ranks.h"
#include "launcher/launch/signs.h"
#include "launcher/terminal_text.h"
#include "launcher/watchdog.h"

namespace strata::launcher {
namespace {

void print_error(std::string_view message) {
  std::cerr << "error: " + neutralize(message) + '\n';
}

int status_of(const std::exception& error) {
  return dynamic_cast<const InputError*>(&error) != nullptr ? kBadInput : kFailed;
}

// A corpus may have many more files than the usual soft limit lets a rank keep open.
void allow_more_open_files() {
  constexpr rlim_t kEnough = 1 << 20;
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = std::max(limit.rlim_cur, std::min(limit.rlim_max, kEnough));
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

// For every rank but the first.
struct Bystander : engine::Observer {
  void failure(std::string_view text) override { print_error(text); }
};

int run_in(World& world, Watchdog& watchdog, engine::Observer& observer,
           const std::function<void(Ranks&)>& work) {
  Ranks ranks(&world, observer);
  std::vector<std::string> names(ranks.size());
  for (int rank = 0; rank < ranks.size(); ++rank) names[rank] = ranks.describe(rank);
  watchdog.watch(&world, std::move(names));
  int status = kFinished;
  try {
    ranks.or_end_all([&] { work(ranks); });
  } catch (const std::exception& error) {
    if (ranks.is_first()) observer.failure(explain(error));
    status = status_of(error);
  }
  ranks.set_activity("its end");
  ranks.or_end_all([&] { ranks.group().barrier(); });
  watchdog.watch(nullptr, {ranks.describe(ranks.rank())});
  return status;
}

}  // namespace

int report_error(const std::exception& error) {
  print_error(explain(error));
  return status_of(error);
}

int run_on_ranks(engine::Environment environment, const std::function<Job()>& read_job,
                 engine::Observer& observer, const RankCommand& command) {
  // MPI needs the job's timeout, but a faulty job is reported only once the ranks can agree on who does that.
  Job job;
  std::exception_ptr fault;
  try {
    job = read_job();
  } catch (const std::exception&) {
    fault = std::current_exception();
  }
  const double timeout = job.recovery.timeout;
  const WorldOptions options = {.timeout_seconds =
                                    timeout > 0 ? timeout : std::numeric_limits<double>::infinity()};
  environment.is_launched = std::getenv(launch::kHeartbeatVariable) != nullptr;
  const auto send = [is_wanted = environment.is_launched](char sign) {
    if (is_wanted) std::fputc(sign, stderr);
  };
  environment.on_folder_fault = [send](engine::FolderFault fault) {
    send(fault == engine::FolderFault::busy ? launch::kFolderBusy : launch::kFolderLost);
  };
  send(launch::kHeartbeat);
  Watchdog watchdog(*options.vitals, observer, timeout, [send] { send(launch::kHeartbeat); });
  const Launch started = Launch::from_process();
  const std::unique_ptr<World> world = open_world(started, options);
  allow_more_open_files();
  // Open MPI 5 binds by default too, but does not tell its ranks whether it has.
  environment.bound_by_mpirun = environment.bound_by_mpirun || started.by_prrte;

  Bystander bystander;
  engine::Observer& own = world->ranks().rank() == 0 ? observer : bystander;
  return run_in(*world, watchdog, own, [&](Ranks& ranks) {
    ranks.together([&] {
      if (fault) std::rethrow_exception(fault);
    });
    environment.world = world.get();
    command(job, environment, own);
  });
}

}  // namespace strata::launcher
