// The `strata` command. Results go to standard output, and for `train` its progress does; the rest goes to
// standard error.

#include <unistd.h>

#include <csignal>
#include <iostream>

#include "core/error.h"
#include "core/text.h"
#include "engine/commands.h"
#include "engine/doctor.h"
#include "engine/ranks.h"
#include "launcher/command_line.h"
#include "launcher/console.h"
#include "launcher/data_view.h"
#include "launcher/job_file.h"
#include "launcher/on_ranks.h"
#include "launcher/terminal_text.h"

namespace strata {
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
bool is_first(const Environment& environment) {
  return environment.world->ranks().rank() == 0;
}

int run_train(const Invocation& invocation) {
  std::signal(SIGPIPE, SIG_IGN);  // losing the log's reader is no reason to lose the run
  const Console::Display display = display_of(STDOUT_FILENO);
  const double started_at = display.seconds();
  Console console(std::cout, std::cerr, display);
  const auto read = [&] {
    Job job = read_job(invocation.job_path, invocation.overrides);
    if (invocation.trace && job.train.trace_steps == 0) job.train.trace_steps = kTracedSteps;
    return job;
  };
  return run_on_ranks(read, console, [&](const Job& job, const Environment& environment, Observer& observer) {
    train(job, environment, observer);
    observer.fact("finished",
                  fmt::format("in {}; the {} in {}", format_duration(display.seconds() - started_at),
                              job.export_.at_end ? "model is" : "metrics are",
                              (job.export_.at_end ? job.output / "model" : job.output).string()));
  });
}

int run_eval(const Invocation& invocation) {
  Console console = console_on_standard_error();
  const auto read = [&] { return read_job(invocation.job_path, invocation.overrides); };
  return run_on_ranks(read, console, [&](const Job& job, const Environment& environment, Observer& observer) {
    const Evaluation result = evaluate(job, environment, observer);
    if (!is_first(environment)) return;
    const Json json =
        Json::Object{{"loss", result.loss}, {"perplexity", result.perplexity}, {"tokens", result.tokens}};
    print_result(invocation.json ? json.dump() + '\n'
                                 : fmt::format("loss {:.4f}, perplexity {:.2f}, over {} tokens\n",
                                               result.loss, result.perplexity, result.tokens));
  });
}

int run_generate(const GenerateRequest& request) {
  Console console = console_on_standard_error();
  const bool is_terminal = ::isatty(STDOUT_FILENO) != 0;
  std::string prompt = request.prompt;  // held back until the start-up lines are over
  const auto emit = [&](std::string_view piece) {
    const std::string text = std::exchange(prompt, "").append(piece);
    print_result(is_terminal ? neutralize(text) : text);
  };
  return run_on_ranks(
      [] { return Job(); }, console,
      [&](const Job& /*job*/, const Environment& environment, Observer& observer) {
        if (const int ranks = environment.world->ranks().size(); ranks > 1)
          throw Shared<InputError>(
              "strata generate runs in one process, but was started as {} ranks. Start it without mpirun.",
              ranks);
        generate(request, environment, observer, emit);
        emit("\n");
      });
}

void run_data_show(const Invocation& invocation) {
  Console console = console_on_standard_error();
  const DataPreview preview = preview_data(
      read_job(invocation.job_path, invocation.overrides), invocation.rows, Environment::from_process(),
      console, invocation.json ? DataPreview::Extent::whole : DataPreview::Extent::start);
  print_result(invocation.json ? preview_as_json(preview) : preview_as_text(preview));
}

int run_doctor(const Invocation& invocation) {
  Console console = console_on_standard_error();
  bool all_ok = true;
  std::string lines;
  Json::Array findings;
  for (const Finding& finding : diagnose(console)) {
    all_ok = all_ok && finding.ok;
    lines += fmt::format("{:<6} {:<9} {}\n", finding.ok ? "ok" : "FAULT", finding.topic,
                         neutralize_line(finding.text));
    findings.emplace_back(Json::Object{{"topic", finding.topic}, {"text", finding.text}, {"ok", finding.ok}});
  }
  const Json json = Json::Object{{"ok", all_ok}, {"findings", findings}};
  print_result(invocation.json ? json.dump() + '\n' : lines);
  return all_ok ? kFinished : kFailed;
}

int run(const Invocation& invocation) {
  switch (invocation.command) {
    case Invocation::Command::print_text:
      print_result(invocation.text);
      break;
    case Invocation::Command::train:
      return run_train(invocation);
    case Invocation::Command::eval:
      return run_eval(invocation);
    case Invocation::Command::generate:
      return run_generate(invocation.generate);
    case Invocation::Command::data_show:
      run_data_show(invocation);
      break;
    case Invocation::Command::doctor:
      return run_doctor(invocation);
  }
  return kFinished;
}

int parse_and_run(const std::vector<std::string>& arguments) {
  Invocation invocation;
  try {
    invocation = parse_command_line(arguments);
  } catch (const InputError& error) {
    Console console = console_on_standard_error();
    return run_on_ranks([&]() -> Job { throw error; }, console, {});  // so that only one rank prints it
  }
  return run(invocation);
}

}  // namespace
}  // namespace strata

int main(int argc, char** argv) {
  std::signal(SIGXFSZ, SIG_IGN);  // so that passing a file size limit is an error that names the file
  try {
    return strata::parse_and_run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    return strata::report_error(error);
  }
}
