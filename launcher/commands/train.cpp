#include <csignal>

#include "core/text.h"
#include "engine/folder/remembered.h"
#include "launcher/commands/commands.h"
#include "launcher/stop_signals.h"

namespace strata::launcher {
namespace {

constexpr int64_t kTracedSteps = 5;

std::string describe_results(const Job& job) {
  if (!job.export_.at_end) return fmt::format("the metrics are in {}", job.output.string());
  const std::string model = (job.output / "model").string(), adapter = (job.output / "adapter").string();
  if (!job.model.lora) return "the model is in " + model;
  return "the adapter is in " + adapter + (job.export_.merge ? ", and the merged model in " + model : "");
}

}  // namespace

int run_train(const Invocation& invocation, const engine::Environment& process) {
  std::signal(SIGPIPE, SIG_IGN);  // losing the log's reader is no reason to lose the run
  engine::StopSignal& stop_signal = catch_stop_signals();
  const Console::Display display = display_of(STDOUT_FILENO);
  const double started_at = display.seconds();
  Console console(std::cout, std::cerr, display);
  const auto read = [&] {
    Job job = engine::with_remembered_settings(invocation.read_job());
    if (invocation.trace && job.train.trace_steps == 0) job.train.trace_steps = kTracedSteps;
    return job;
  };
  engine::Ending ending = engine::Ending::finished;
  const auto train = [&](const Job& job, const engine::Environment& environment, engine::Observer& observer) {
    engine::Environment stoppable = environment;
    stoppable.stop_signal = &stop_signal;
    ending = engine::train(job, stoppable, observer);
    if (ending == engine::Ending::stopped) return;
    observer.fact("finished", fmt::format("in {}; {}", format_duration(display.seconds() - started_at),
                                          describe_results(job)));
  };
  const int status = run_on_ranks(process, read, console, train);
  return status == kFinished && ending == engine::Ending::stopped ? kStopped : status;
}

}  // namespace strata::launcher
