#pragma once

#include <string>

#include "core/reporter.h"
#include "launcher/command_line.h"

namespace strata::launcher {

struct CommandOutput {
  std::string text;      // for standard output
  bool is_clean = true;  // no fault or difference was found
};

// Runs one of the `ckpt` commands.
CommandOutput run_checkpoint_command(const Invocation& invocation, const engine::Environment& environment,
                                     Reporter& reporter);

}  // namespace strata::launcher
