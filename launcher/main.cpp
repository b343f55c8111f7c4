// The `strata` command. Results go to standard output, and for `train` its progress does; the rest goes to
// standard error.

#include <unistd.h>

#include <csignal>
#include <iostream>
#include <new>

#include "core/error.h"
#include "core/text.h"
#include "engine/commands.h"
#include "engine/doctor.h"
#include "launcher/command_line.h"
#include "launcher/console.h"
#include "launcher/data_view.h"
#include "launcher/job_file.h"
#include "launcher/ranks.h"
#include "launcher/terminal_text.h"

namespace strata {
namespace {

constexpr int kFinished = 0;
constexpr int kFailed = 1;
constexpr int kBadInput = 2;

void print_result(std::string_view text) {
  if (!(std::cout << text << std::flush)) throw Error("Cannot write to standard output.");
}

Console console_on_standard_error() {
  return {std::cerr, std::cerr, Console::Display::of_descriptor(STDERR_FILENO)};
}

void run_train(const Invocation& invocation) {
  std::signal(SIGPIPE, SIG_IGN);  // losing the log's reader is no reason to lose the run
  const Console::Display display = Console::Display::of_descriptor(STDOUT_FILENO);
  const double started_at = display.seconds();
  Console console(std::cout, std::cerr, display);
  require_single_rank(console);
  const Job job = read_job(invocation.job_path, invocation.overrides);
  train(job, Environment::from_process(), console);
  console.fact("finished", fmt::format("in {}; the {} in {}", format_duration(display.seconds() - started_at),
                                       job.export_.at_end ? "model is" : "metrics are",
                                       (job.export_.at_end ? job.output / "model" : job.output).string()));
}

void run_eval(const Invocation& invocation) {
  Console console = console_on_standard_error();
  require_single_rank(console);
  const Evaluation result =
      evaluate(read_job(invocation.job_path, invocation.overrides), Environment::from_process(), console);
  const Json json =
      Json::Object{{"loss", result.loss}, {"perplexity", result.perplexity}, {"tokens", result.tokens}};
  print_result(invocation.json ? json.dump() + '\n'
                               : fmt::format("loss {:.4f}, perplexity {:.2f}, over {} tokens\n", result.loss,
                                             result.perplexity, result.tokens));
}

void run_generate(const GenerateRequest& request) {
  Console console = console_on_standard_error();
  require_single_rank(console);
  const bool is_terminal = ::isatty(STDOUT_FILENO) != 0;
  std::string prompt = request.prompt;  // held back until the start-up lines are over
  const auto emit = [&](std::string_view piece) {
    const std::string text = std::exchange(prompt, "").append(piece);
    print_result(is_terminal ? neutralize(text) : text);
  };
  generate(request, Environment::from_process(), console, emit);
  emit("\n");
}

void run_data_show(const Invocation& invocation) {
  Console console = console_on_standard_error();
  const DataPreview preview = preview_data(read_job(invocation.job_path, invocation.overrides),
                                           invocation.rows, Environment::from_process(), console);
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
      run_train(invocation);
      break;
    case Invocation::Command::eval:
      run_eval(invocation);
      break;
    case Invocation::Command::generate:
      run_generate(invocation.generate);
      break;
    case Invocation::Command::data_show:
      run_data_show(invocation);
      break;
    case Invocation::Command::doctor:
      return run_doctor(invocation);
  }
  return kFinished;
}

int fail(std::string_view message, int status) {
  std::cerr << "error: " + neutralize(message) + '\n';
  return status;
}

}  // namespace
}  // namespace strata

int main(int argc, char** argv) {
  using namespace strata;
  std::signal(SIGXFSZ, SIG_IGN);  // so that passing a file size limit is an error that names the file
  try {
    return run(parse_command_line({argv + 1, argv + argc}));
  } catch (const InputError& error) {
    return fail(error.what(), kBadInput);
  } catch (const std::bad_alloc&) {
    return fail("Out of memory. Free some, or set memory.host to what is free.", kFailed);
  } catch (const std::exception& error) {
    return fail(error.what(), kFailed);
  }
}
