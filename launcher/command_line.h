#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "engine/checkpoints/tools.h"
#include "engine/commands.h"
#include "launcher/job_file.h"
#include "launcher/launch/supervisor.h"

namespace strata::launcher {

// What the user typed.
struct Invocation {
  using Command = int (*)(const Invocation&, const engine::Environment&);

  Command command = nullptr;  // null: only print `text`
  std::string text;           // the help, the version or completions
  std::string job_path;
  std::vector<std::string> overrides;
  std::string path, other_path;  // the arguments of a command that takes no job
  std::string prepared_path;
  std::filesystem::path cluster_file, out_file, trace_file;  // of plan and profile; empty: not given
  bool json = false;
  bool trace = false;
  int64_t rows = 3;
  engine::GenerateRequest generate;
  launch::Request launch;
  engine::ExportRequest export_;

  Job read_job() const { return launcher::read_job(job_path, overrides); }
};

// `arguments` are those after the program's name. Bad usage is an InputError.
Invocation parse_command_line(const std::vector<std::string>& arguments);

}  // namespace strata::launcher
