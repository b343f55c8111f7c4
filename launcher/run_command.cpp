// The `strata` command. Results go to standard output, and for `train` its progress does; the rest goes to
// standard error.

#include <unistd.h>

#include <csignal>
#include <iostream>

#include "core/error.h"
#include "core/ranks.h"
#include "core/text.h"
#include "engine/commands.h"
#include "engine/doctor.h"
#include "engine/folder/remembered.h"
#include "launcher/checkpoint_commands.h"
#include "launcher/command_line.h"
#include "launcher/console.h"
#include "launcher/data_view.h"
#include "launcher/import_deepspeed.h"
#include "launcher/job_file.h"
#include "launcher/launch/supervisor.h"
#include "launcher/on_ranks.h"
#include "launcher/report/page.h"
#include "launcher/stop_signals.h"
#include "launcher/terminal_text.h"
#include "strata/strata.h"

namespace strata::launcher {
namespace {

constexpr int64_t kTracedSteps = 5;

void print_result(std::string_view text) {
  if (!(std::cout << text << std::flush)) throw Error("Cannot write to standard output.");
}

// mpirun gives its ranks a terminal, wherever its own output goes.
Console::Display display_of(int descriptor) {
  Console::Display display = Console::Display::of_descriptor(descriptor);
  if (Launch::from_process().by_launcher) display.columns = [] { return 0; };
  return display;
}

Console console_on_standard_error() {
  return {std::cerr, std::cerr, display_of(STDERR_FILENO)};
}

// For what only one rank should do.
bool is_first(const engine::Environment& environment) {
  return environment.world->ranks().rank() == 0;
}

std::string describe_results(const Job& job) {
  if (!job.export_.at_end) return fmt::format("the metrics are in {}", job.output.string());
  const std::string model = (job.output / "model").string(), adapter = (job.output / "adapter").string();
  if (!job.model.lora) return "the model is in " + model;
  return "the adapter is in " + adapter + (job.export_.merge ? ", and the merged model in " + model : "");
}

int run_train(const Invocation& invocation, const engine::Environment& process) {
  std::signal(SIGPIPE, SIG_IGN);  // losing the log's reader is no reason to lose the run
  engine::StopSignal& stop_signal = catch_stop_signals();
  const Console::Display display = display_of(STDOUT_FILENO);
  const double started_at = display.seconds();
  Console console(std::cout, std::cerr, display);
  const auto read = [&] {
    Job job = engine::with_remembered_settings(read_job(invocation.job_path, invocation.overrides));
    if (invocation.trace && job.train.trace_steps == 0) job.train.trace_steps = kTracedSteps;
    return job;
  };
  engine::Ending ending = engine::Ending::finished;
  const int status = run_on_ranks(
      process, read, console,
      [&](const Job& job, const engine::Environment& environment, engine::Observer& observer) {
        engine::Environment stoppable = environment;
        stoppable.stop_signal = &stop_signal;
        ending = engine::train(job, stoppable, observer);
        if (ending == engine::Ending::stopped) return;
        observer.fact("finished", fmt::format("in {}; {}", format_duration(display.seconds() - started_at),
                                              describe_results(job)));
      });
  return status == kFinished && ending == engine::Ending::stopped ? kStopped : status;
}

int run_launch(const Invocation& invocation) {
  std::signal(SIGPIPE, SIG_IGN);
  Console console = console_on_standard_error();
  return launch::supervise(invocation.launch, invocation.job_path, invocation.overrides, console);
}

int run_eval(const Invocation& invocation, const engine::Environment& process) {
  Console console = console_on_standard_error();
  const auto read = [&] { return read_job(invocation.job_path, invocation.overrides); };
  return run_on_ranks(
      process, read, console,
      [&](const Job& job, const engine::Environment& environment, engine::Observer& observer) {
        const engine::Evaluation result = engine::evaluate(job, environment, observer);
        if (!is_first(environment)) return;
        const Json json =
            Json::Object{{"loss", result.loss}, {"perplexity", result.perplexity}, {"tokens", result.tokens}};
        print_result(invocation.json ? json.dump() + '\n'
                                     : fmt::format("loss {:.4f}, perplexity {:.2f}, over {} tokens\n",
                                                   result.loss, result.perplexity, result.tokens));
      });
}

int run_generate(const engine::GenerateRequest& request, const engine::Environment& process) {
  Console console = console_on_standard_error();
  const bool is_terminal = ::isatty(STDOUT_FILENO) != 0;
  const auto emit = [&](std::string_view text) {
    print_result(is_terminal ? neutralize(text) : std::string(text));
  };
  return run_on_ranks(
      process, [] { return Job(); }, console,
      [&](const Job& /*job*/, const engine::Environment& environment, engine::Observer& observer) {
        if (const int ranks = environment.world->ranks().size(); ranks > 1)
          throw Shared<InputError>(
              "strata generate runs in one process, but was started as {} ranks. Start it without mpirun.",
              ranks);
        generate(request, environment, observer, emit);
        emit("\n");
      });
}

void run_data_show(const Invocation& invocation, const engine::Environment& process) {
  Console console = console_on_standard_error();
  const engine::DataPreview preview =
      preview_data(read_job(invocation.job_path, invocation.overrides), invocation.rows, process, console,
                   invocation.json ? engine::DataPreview::Extent::whole : engine::DataPreview::Extent::start);
  const bool has_colour = display_of(STDOUT_FILENO).columns() > 0 && std::getenv("NO_COLOR") == nullptr;
  print_result(invocation.json ? preview_as_json(preview) : preview_as_text(preview, has_colour));
}

void run_data_prepare(const Invocation& invocation, const engine::Environment& process) {
  Console console = console_on_standard_error();
  prepare_data(read_job(invocation.job_path, invocation.overrides), invocation.prepared_path, process,
               console);
}

int run_plan(const Invocation& invocation, const engine::Environment& process) {
  Console console = console_on_standard_error();
  PlanRequest request = invocation.plan;
  request.json = invocation.json;
  const auto read = [&] { return read_job(invocation.job_path, invocation.overrides); };
  return run_on_ranks(
      process, read, console,
      [&](const Job& job, const engine::Environment& environment, engine::Observer& observer) {
        print_result(plan(job, request, environment, observer));
      });
}

int run_profile(const Invocation& invocation, const engine::Environment& process) {
  Console console = console_on_standard_error();
  const auto read = [&] { return job_of_overrides(invocation.overrides); };
  return run_on_ranks(
      process, read, console,
      [&](const Job& job, const engine::Environment& environment, engine::Observer& observer) {
        print_result(profile(job, invocation.plan.out, environment, observer));
      });
}

int run_doctor(const Invocation& invocation) {
  Console console = console_on_standard_error();
  bool all_ok = true;
  std::string lines;
  Json::Array findings;
  for (const engine::Finding& finding : engine::diagnose(console)) {
    all_ok = all_ok && finding.ok;
    lines += fmt::format("{:<6} {:<9} {}\n", finding.ok ? "ok" : "FAULT", finding.topic,
                         neutralize_line(finding.text));
    findings.emplace_back(Json::Object{{"topic", finding.topic}, {"text", finding.text}, {"ok", finding.ok}});
  }
  const Json json = Json::Object{{"ok", all_ok}, {"findings", findings}};
  print_result(invocation.json ? json.dump() + '\n' : lines);
  return all_ok ? kFinished : kFailed;
}

int run_ckpt(const Invocation& invocation, const engine::Environment& process) {
  Console console = console_on_standard_error();
  const CommandOutput output = run_checkpoint_command(invocation, process, console);
  print_result(output.text);
  return output.is_clean ? kFinished : kFailed;
}

int run(const Invocation& invocation, const engine::Environment& process) {
  switch (invocation.command) {
    case Invocation::Command::print_text:
      print_result(invocation.text);
      break;
    case Invocation::Command::train:
      return run_train(invocation, process);
    case Invocation::Command::launch:
      return run_launch(invocation);
    case Invocation::Command::eval:
      return run_eval(invocation, process);
    case Invocation::Command::generate:
      return run_generate(invocation.generate, process);
    case Invocation::Command::data_show:
      run_data_show(invocation, process);
      break;
    case Invocation::Command::data_prepare:
      run_data_prepare(invocation, process);
      break;
    case Invocation::Command::report:
      print_result(neutralize_line(report::write_page(invocation.path).string()) + '\n');
      break;
    case Invocation::Command::import_deepspeed:
      print_result(import_deepspeed(invocation.path));
      break;
    case Invocation::Command::plan:
      return run_plan(invocation, process);
    case Invocation::Command::profile:
      return run_profile(invocation, process);
    case Invocation::Command::doctor:
      return run_doctor(invocation);
    case Invocation::Command::ckpt_list:
    case Invocation::Command::ckpt_inspect:
    case Invocation::Command::ckpt_verify:
    case Invocation::Command::ckpt_diff:
    case Invocation::Command::ckpt_export:
      return run_ckpt(invocation, process);
  }
  return kFinished;
}

int parse_and_run(const std::vector<std::string>& arguments, const engine::Environment& process) {
  Invocation invocation;
  try {
    invocation = parse_command_line(arguments);
  } catch (const InputError& error) {
    Console console = console_on_standard_error();
    return run_on_ranks(process, [&]() -> Job { throw error; }, console,
                        {});  // so that only one rank prints it
  }
  return run(invocation, process);
}

}  // namespace

}  // namespace strata::launcher

namespace strata {

int run_command(int argc, const char* const* argv, const std::vector<Family>& families) {
  std::signal(SIGXFSZ, SIG_IGN);  // so that passing a file size limit is an error that names the file
  try {
    engine::Environment process = engine::Environment::from_process();
    process.families = families;
    return launcher::parse_and_run({argv + std::min(argc, 1), argv + argc}, process);
  } catch (const std::exception& error) {
    return launcher::report_error(error);
  }
}

}  // namespace strata
