#include "core/file.h"
#include "launcher/commands/commands.h"
#include "launcher/report/page.h"

namespace strata::launcher {

int run_report(const Invocation& invocation, const engine::Environment& /*process*/) {
  const std::filesystem::path folder = invocation.path, page = folder / "report.html";
  write_file_atomically(page, report::make_page(report::read_run(folder)));
  print_result(neutralize_line(page.string()) + '\n');
  return kFinished;
}

}  // namespace strata::launcher
