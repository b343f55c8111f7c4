#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "engine/checkpoints/tools.h"
#include "engine/commands.h"
#include "launcher/launch/supervisor.h"
#include "launcher/plan/commands.h"

namespace strata::launcher {

// What the user typed.
struct Invocation {
  enum class Command : uint8_t {
    print_text,
    train,
    launch,
    eval,
    generate,
    data_show,
    data_prepare,
    plan,
    profile,
    doctor,
    report,
    import_deepspeed,
    ckpt_list,
    ckpt_inspect,
    ckpt_verify,
    ckpt_diff,
    ckpt_export
  };

  Command command = Command::print_text;
  std::string text;  // the help or the version
  std::string job_path;
  std::string path;  // of report and import-deepspeed
  std::vector<std::string> overrides;
  std::string prepared_path;
  bool json = false;
  bool trace = false;
  int64_t rows = 3;
  engine::GenerateRequest generate;
  launch::Request launch;
  std::string checkpoint, other_checkpoint;
  engine::ExportRequest export_;
  PlanRequest plan;  // `profile` uses its `out`
};

// `arguments` are those after the program's name. Bad usage is an InputError.
Invocation parse_command_line(const std::vector<std::string>& arguments);

}  // namespace strata::launcher
