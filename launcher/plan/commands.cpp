#include "launcher/plan/commands.h"

#include "core/cpu/cpu_device.h"
#include "core/text.h"
#include "engine/ranks.h"
#include "launcher/plan/cluster_file.h"
#include "launcher/plan/launch_line.h"
#include "launcher/plan/output_file.h"
#include "launcher/plan/plan_view.h"
#include "launcher/plan/planned_model.h"
#include "launcher/plan/profile.h"
#include "launcher/terminal_text.h"

namespace strata::planner {
namespace {

namespace fs = std::filesystem;

// Planning needs no data, length of training or run folder.
void validate_for_planning(Job job) {
  if (job.data.train.empty() && job.data.train_sources.empty()) job.data.train = "/";
  if (job.output.empty()) job.output = "/";
  if (!job.train.epochs && !job.train.tokens) job.train.steps = job.train.steps.value_or(1);
  validate(job, JobUse::train);
}

[[noreturn]] void refuse(const Findings& findings, const JobProblem& problem) {
  if (findings.near_misses.empty() && problem.problem().given.order == Order::round_robin)
    throw InputError(
        "The round-robin schedule takes the cards of one node, and no node has as many as the job asks for. "
        "Lower "
        "parallel.pipeline, or use parallel.schedule=layer-major.");
  if (findings.near_misses.empty())
    throw InputError(
        "No layout of the cluster agrees with the job's parallel keys and train.global_batch. Leave more of "
        "them auto.");
  const Outcome& nearest = findings.near_misses.front();
  throw InputError(
      "No plan fits. The nearest is {}, in which {}.\nUse more memory or cards, a shorter "
      "data.sequence_length, or leave more keys auto.",
      describe(nearest, problem), nearest.shortfall);
}

void write_job(const Job& job, const fs::path& path, Reporter& reporter) {
  write_output(kPlanFile, path, to_yaml(job));
  try {
    validate(job, JobUse::train);
  } catch (const InputError& error) {
    reporter.notice(fmt::format("{} cannot run yet. {}", quote(path.string()), error.what()));
  }
}

// Planning reads no data, so what follows from the data stays `auto`. A fine-tune's batch may then be small.
Job with_sizes_open(Job planned, const Job& asked) {
  planned.data.sequence_length = asked.data.sequence_length;
  planned.train.global_batch = asked.train.global_batch;
  if (!asked.train.global_batch && !asked.model.from.empty())
    planned.train.micro_batch = asked.train.micro_batch;
  return planned;
}

std::string plan_on(const Cluster& cluster, Job job, const PlanRequest& request,
                    const Environment& environment, Reporter& reporter) {
  const ModelInputs inputs = read_model(job, environment, reporter);
  const Job asked = job;
  job.data.sequence_length = resolve_sequence_length(job, inputs.model(), reporter);
  const JobProblem problem(job, inputs.model(), cluster);
  Findings findings =
      search(problem.problem(), cluster, {.threads = usable_cores(), .must_fit = !problem.is_settled()});
  if (findings.plans.empty()) refuse(findings, problem);

  const Outcome& best = findings.plans.front();
  if (!request.trace.empty()) {
    const Outcome traced =
        try_choice(best.choice, problem.problem(), cluster, {.threads = usable_cores(), .traces = true});
    write_output(kTraceFile, request.trace, traced.prediction.trace);
  }
  std::string launch;
  if (!request.out.empty()) {
    write_job(with_sizes_open(problem.job_for(best.choice), asked), request.out, reporter);
    // Only the program that brought a family can train it.
    launch = launch_line(best.choice, problem.slots(), request.out,
                         environment.families.empty() ? "strata" : program_invocation_name);
  }
  if (!request.json)
    return findings_as_text(findings, problem) +
           (launch.empty() ? "" : "\nStart it with\n  " + neutralize_line(launch) + "\n");
  Json json = findings_as_json(findings, problem);
  if (!launch.empty()) json.set("launch", launch);
  return json.dump() + '\n';
}

}  // namespace

std::string plan(const Job& job, const PlanRequest& request, const Environment& environment,
                 Reporter& reporter) {
  Ranks ranks(environment.world, reporter);
  ranks.together([&] {
    validate_for_planning(job);
    if (!ranks.is_first()) return;
    check_output(kPlanFile, request.out, {job.file, request.cluster, job.model.config_path});
    check_output(kTraceFile, request.trace, {job.file, request.cluster, job.model.config_path, request.out});
  });
  const Cluster cluster = request.cluster.empty()
                              ? Machines(job, environment, ranks).stored_profile()
                              : ranks.together([&] { return read_cluster(request.cluster); });
  return ranks.together(
      [&] { return ranks.is_first() ? plan_on(cluster, job, request, environment, reporter) : ""; });
}

std::string profile(const Job& job, const fs::path& out, const Environment& environment, Reporter& reporter) {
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
  Machines machines(job, environment, ranks);
  if (!std::ranges::is_sorted(machines.rank_of_slot()))
    reporter.notice(
        "The ranks of a host are not numbered in a row, as plans assume. Start jobs with the line that "
        "strata plan prints.");
  const std::string text = to_yaml(machines.measure(Machines::Effort::full));
  ranks.together([&] {
    if (ranks.is_first() && !out.empty()) write_output(kProfileFile, out, text);
  });
  return ranks.is_first() ? neutralize(text) : "";
}

}  // namespace strata::planner
