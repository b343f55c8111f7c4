// The `strata` command: reads the command line, and runs the function in commands/ that it names.

#include <csignal>

#include "core/error.h"
#include "launcher/commands/commands.h"
#include "strata/strata.h"

namespace strata {
namespace launcher {
namespace {

int parse_and_run(const std::vector<std::string>& arguments, const engine::Environment& process) {
  Invocation invocation;
  try {
    invocation = parse_command_line(arguments);
  } catch (const InputError& error) {
    // As a faulty job, so that only one rank prints it.
    Console console = console_on_standard_error();
    return run_on_ranks(process, [&]() -> Job { throw error; }, console, {});
  }
  if (invocation.command != nullptr) return invocation.command(invocation, process);
  print_result(invocation.text);
  return kFinished;
}

}  // namespace
}  // namespace launcher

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
