#include <cstdlib>

#include "launcher/commands/commands.h"
#include "launcher/data_view.h"

namespace strata::launcher {

int run_data_show(const Invocation& invocation, const engine::Environment& process) {
  using Extent = engine::DataPreview::Extent;
  Console console = console_on_standard_error();
  const engine::DataPreview preview =
      engine::preview_data(invocation.read_job(), invocation.rows, process, console,
                           invocation.json ? Extent::whole : Extent::start);
  const bool has_colour = display_of(STDOUT_FILENO).columns() > 0 && std::getenv("NO_COLOR") == nullptr;
  print_result(invocation.json ? preview_as_json(preview) : preview_as_text(preview, has_colour));
  return kFinished;
}

int run_data_prepare(const Invocation& invocation, const engine::Environment& process) {
  Console console = console_on_standard_error();
  engine::prepare_data(invocation.read_job(), invocation.prepared_path, process, console);
  return kFinished;
}

}  // namespace strata::launcher
