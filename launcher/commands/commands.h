#pragma once

// The commands, each in the file of its name, and what they share. Results go to standard output, and for
// `train` its progress does; the rest goes to standard error.

#include <unistd.h>

#include <iostream>

#include "core/error.h"
#include "launcher/command_line.h"
#include "launcher/console.h"
#include "launcher/on_ranks.h"
#include "launcher/terminal_text.h"

namespace strata::launcher {

// Each gives the exit status.
int run_train(const Invocation& invocation, const engine::Environment& process);
int run_launch(const Invocation& invocation, const engine::Environment& process);
int run_eval(const Invocation& invocation, const engine::Environment& process);
int run_generate(const Invocation& invocation, const engine::Environment& process);
int run_data_show(const Invocation& invocation, const engine::Environment& process);
int run_data_prepare(const Invocation& invocation, const engine::Environment& process);
int run_ckpt_list(const Invocation& invocation, const engine::Environment& process);
int run_ckpt_inspect(const Invocation& invocation, const engine::Environment& process);
int run_ckpt_verify(const Invocation& invocation, const engine::Environment& process);
int run_ckpt_diff(const Invocation& invocation, const engine::Environment& process);
int run_ckpt_export(const Invocation& invocation, const engine::Environment& process);
int run_report(const Invocation& invocation, const engine::Environment& process);
int run_import_deepspeed(const Invocation& invocation, const engine::Environment& process);
int run_plan(const Invocation& invocation, const engine::Environment& process);
int run_profile(const Invocation& invocation, const engine::Environment& process);
int run_doctor(const Invocation& invocation, const engine::Environment& process);

inline void print_result(std::string_view text) {
  if (!(std::cout << text << std::flush)) throw Error("Cannot write to standard output.");
}

// mpirun gives its ranks a terminal, wherever its own output goes.
inline Console::Display display_of(int descriptor) {
  Console::Display display = Console::Display::of_descriptor(descriptor);
  if (Launch::from_process().by_launcher) display.columns = [] { return 0; };
  return display;
}

inline Console console_on_standard_error() {
  return {std::cerr, std::cerr, display_of(STDERR_FILENO)};
}

}  // namespace strata::launcher
