#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "engine/commands.h"

namespace strata {

// What the user typed.
struct Invocation {
  enum class Command : uint8_t { print_text, train, eval, generate, data_show, doctor };

  Command command = Command::print_text;
  std::string text;  // the help or the version
  std::string job_path;
  std::vector<std::string> overrides;
  bool json = false;
  bool trace = false;
  int64_t rows = 3;
  GenerateRequest generate;
};

// `arguments` are those after the program's name. Bad usage is an InputError.
Invocation parse_command_line(const std::vector<std::string>& arguments);

}  // namespace strata
