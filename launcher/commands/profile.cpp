#include <algorithm>

#include "core/ranks.h"
#include "engine/setup/open_device.h"
#include "launcher/commands/commands.h"
#include "launcher/plan/output_file.h"
#include "planner/cluster/cluster_file.h"
#include "planner/cluster/machines.h"

namespace strata::launcher {
namespace {

// Of the job, only the keys that choose the device, its threads, its memory and its disks count.
void profile(const Job& job, const std::filesystem::path& out, const engine::Environment& environment,
             Reporter& reporter) {
  Ranks ranks(environment.world, reporter);
  ranks.together([&] {
    for (const auto& [key, origin] : job.origins) {
      if (key != "device" && key != "threads" && key != "memory.device" && key != "offload.nvme_paths" &&
          key != "offload.io")
        throw InputError(
            "{} has no bearing on a profile, which takes device, threads, memory.device, offload.nvme_paths "
            "and offload.io.",
            job.locate(key));
    }
    if (ranks.is_first()) check_output(kProfileFile, out);
  });
  engine::RankDevice device(job, Purpose::train, environment, ranks);
  planner::Machines& machines = device.machines();
  if (!std::ranges::is_sorted(machines.sizes().ranks))
    reporter.notice(
        "The ranks of a host are not numbered in a row, as plans assume. Start jobs with the line that "
        "strata plan prints.");
  const std::string text = to_yaml(machines.measure(device.device(), planner::Machines::Effort::full));
  ranks.together([&] {
    if (ranks.is_first() && !out.empty()) write_output(kProfileFile, out, text);
  });
  if (ranks.is_first()) print_result(neutralize(text));
}

}  // namespace

int run_profile(const Invocation& invocation, const engine::Environment& process) {
  const auto measure = [&](const Job& job, const engine::Environment& environment, Reporter& reporter) {
    profile(job, invocation.out_file, environment, reporter);
  };
  Console console = console_on_standard_error();
  return run_on_ranks(
      process, [&] { return job_of_overrides(invocation.overrides); }, console, measure);
}

}  // namespace strata::launcher
