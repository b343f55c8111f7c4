#include <csignal>

#include "launcher/commands/commands.h"
#include "launcher/launch/supervisor.h"

namespace strata::launcher {

int run_launch(const Invocation& invocation, const engine::Environment& /*process*/) {
  std::signal(SIGPIPE, SIG_IGN);
  Console console = console_on_standard_error();
  return launch::supervise(invocation.launch, invocation.job_path, invocation.overrides, console);
}

}  // namespace strata::launcher
