#include "launcher/import_deepspeed.h"
#include "launcher/commands/commands.h"

namespace strata::launcher {

int run_import_deepspeed(const Invocation& invocation, const engine::Environment& /*process*/) {
  print_result(import_deepspeed(invocation.path));
  return kFinished;
}

}  // namespace strata::launcher
