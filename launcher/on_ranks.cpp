#include "launcher/on_ranks.h"

#include <iostream>
#include <limits>

#include "engine/ranks.h"
#include "launcher/terminal_text.h"

namespace strata {
namespace {

void print_error(std::string_view message) {
  std::cerr << "error: " + neutralize(message) + '\n';
}

int status_of(const std::exception& error) {
  return dynamic_cast<const InputError*>(&error) != nullptr ? kBadInput : kFailed;
}

// For every rank but the first.
struct Bystander : Observer {
  void failure(std::string_view text) override { print_error(text); }
};

}  // namespace

int report_error(const std::exception& error) {
  print_error(explain(error));
  return status_of(error);
}

int run_on_ranks(const std::function<Job()>& read_job, Observer& observer, const RankCommand& command) {
  // MPI needs the job's timeout, but a faulty job is reported only once the ranks can agree on who does that.
  Job job;
  std::exception_ptr fault;
  try {
    job = read_job();
  } catch (const std::exception&) {
    fault = std::current_exception();
  }
  const double timeout =
      job.recovery.timeout > 0 ? job.recovery.timeout : std::numeric_limits<double>::infinity();
  const std::unique_ptr<World> world = open_world(Launch::from_process(), {.timeout_seconds = timeout});

  Bystander bystander;
  Observer& own = world->ranks().rank() == 0 ? observer : bystander;
  Ranks ranks(world.get(), own);
  try {
    ranks.or_end_all([&] {
      ranks.together([&] {
        if (fault) std::rethrow_exception(fault);
      });
      Environment environment = Environment::from_process();
      environment.world = world.get();
      command(job, environment, own);
    });
    return kFinished;
  } catch (const std::exception& error) {
    if (ranks.is_first()) own.failure(explain(error));
    return status_of(error);
  }
}

}  // namespace strata
