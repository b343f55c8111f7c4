#include "core/shared_error.h"
#include "launcher/commands/commands.h"

namespace strata::launcher {

int run_generate(const Invocation& invocation, const engine::Environment& process) {
  const bool is_terminal = ::isatty(STDOUT_FILENO) != 0;
  const auto emit = [&](std::string_view text) {
    print_result(is_terminal ? neutralize(text) : std::string(text));
  };
  const auto generate = [&](const Job& /*job*/, const engine::Environment& environment, Reporter& reporter) {
    if (const int ranks = environment.world->ranks().size(); ranks > 1)
      throw Shared<InputError>(
          "strata generate runs in one process, but was started as {} ranks. Start it without mpirun.",
          ranks);
    engine::generate(invocation.generate, environment, reporter, emit);
    emit("\n");
  };
  Console console = console_on_standard_error();
  return run_on_ranks(
      process, [] { return Job(); }, console, generate);
}

}  // namespace strata::launcher
