#include "core/cpu/cpu_device.h"
#include "core/ranks.h"
#include "core/text.h"
#include "engine/folder/routing_record.h"
#include "engine/optimizers/optimizer.h"
#include "engine/setup/agreement.h"
#include "engine/setup/defaults.h"
#include "engine/setup/open_device.h"
#include "job/yaml.h"
#include "launcher/commands/commands.h"
#include "launcher/plan/launch_line.h"
#include "launcher/plan/output_file.h"
#include "launcher/plan/plan_view.h"
#include "planner/cluster/cluster_file.h"
#include "planner/cluster/machines.h"
#include "planner/plan_job.h"

namespace strata::launcher {
namespace {

constexpr int64_t kMostDealtExperts = job::kMaxYamlValues * 4 / 5;  // the rest is for the other keys

bool lacks_data(const Job& job) {
  return job.data.train.empty() && job.data.train_sources.empty();
}

// Planning needs no data, length of training or run folder.
void validate_for_planning(Job job) {
  if (lacks_data(job)) job.data.train = "/";
  if (job.output.empty()) job.output = "/";
  if (!job.train.epochs && !job.train.tokens) job.train.steps = job.train.steps.value_or(1);
  validate(job, job::JobUse::train);
}

void write_job(const Job& job, const std::filesystem::path& path, Reporter& reporter) {
  write_output(kPlanFile, path, to_yaml(job));
  try {
    validate(job, job::JobUse::train);
  } catch (const InputError& error) {
    reporter.notice(fmt::format("{} cannot run yet. {}", quote(path.string()), error.what()));
  }
}

// What follows from the data stays `auto`. A fine-tune's batch may then be small.
Job with_sizes_open(Job planned, const Job& asked) {
  planned.data.sequence_length = asked.data.sequence_length;
  planned.train.global_batch = asked.train.global_batch;
  if (!asked.train.global_batch && !asked.model.from.empty())
    planned.train.micro_batch = asked.train.micro_batch;
  return planned;
}

// Without data to read, a fine-tune is planned with the usual sizes. A model that has weights then needs only
// its config.
Job with_usual_sizes(Job job, std::optional<engine::ModelInputs>& inputs,
                     const engine::Environment& environment, Reporter& reporter) {
  Job without_tokenizer = job;
  if (!job.model.from.empty()) without_tokenizer.model.tokenizer = "bytes";
  inputs.emplace(without_tokenizer, environment, reporter);
  job.data.sequence_length = engine::resolve_sequence_length(job, inputs->model(), reporter);
  job.train.global_batch =
      job.train.global_batch.value_or(std::max(engine::kUsualBatch, job.train.micro_batch.value_or(1)));
  return job;
}

// Nothing unless the job's run has recorded its routing.
std::optional<planner::Dealing> deal_by_routing(const planner::Choice& choice,
                                                const planner::Problem& problem, Reporter& reporter) {
  const Job& job = problem.job;
  if (job.output.empty() || problem.fewest_experts == 0) return {};
  constexpr std::string_view kOutcome = "The experts keep their order.";
  engine::RoutingRecord record;
  try {
    record = engine::RoutingRecord::read(job.output);
  } catch (const InputError& error) {
    reporter.notice(fmt::format("{} {}", error.what(), kOutcome));
  }
  if (record.tokens.empty()) return {};
  if (const int64_t experts = std::ssize(problem.model.expert_places); experts > kMostDealtExperts) {
    reporter.notice(fmt::format("The model has {} experts, and a job file has room for the order of {}. {}",
                                experts, kMostDealtExperts, kOutcome));
    return {};
  }
  std::optional<planner::Dealing> dealing = planner::deal_experts(
      record.tokens, job.parallel.expert_order, problem.model, problem.draft(choice).plan.layout);
  if (!dealing) {
    reporter.notice(fmt::format("{} is of a model with other experts. {}",
                                quote((job.output / engine::RoutingRecord::kName).string()), kOutcome));
  }
  return dealing;
}

// Writes the files, and gives the text to print.
std::string present(const planner::Findings& findings, const planner::Problem& problem, const Job& asked,
                    const Invocation& request, const engine::Environment& environment, Reporter& reporter) {
  const planner::Outcome& best = findings.plans.front();
  if (!request.trace_file.empty()) {
    const planner::Outcome traced =
        planner::try_choice(best.choice, problem, {.threads = usable_cores(), .traces = true});
    write_output(kTraceFile, request.trace_file, traced.prediction.trace);
  }
  const std::optional<planner::Dealing> dealing = deal_by_routing(best.choice, problem, reporter);
  std::string launch;
  if (!request.out_file.empty()) {
    Job planned = with_sizes_open(problem.job_for(best.choice), asked);
    if (dealing) planned.parallel.expert_order = dealing->order;
    write_job(planned, request.out_file, reporter);
    // Only the program that brought a family can train it.
    launch = launch_line(best.choice, problem.workers, request.out_file,
                         environment.families.empty() ? "strata" : program_invocation_name);
  }
  if (!request.json)
    return findings_as_text(findings, problem, dealing) +
           (launch.empty() ? "" : "\nStart it with\n  " + neutralize_line(launch) + "\n");
  Json json = findings_as_json(findings, problem, dealing);
  if (!launch.empty()) json.set("launch", launch);
  return json.dump() + '\n';
}

// All ranks call it, and only the first gets the text to print. If no plan fits, and the job leaves something
// to choose, that is an InputError.
std::string plan(const Job& job, const Invocation& request, const engine::Environment& environment,
                 Reporter& reporter) {
  Ranks ranks(environment.world, reporter);
  ranks.together([&] {
    validate_for_planning(job);
    if (!ranks.is_first()) return;
    check_output(kPlanFile, request.out_file, {job.file, request.cluster_file, job.model.config_path});
    check_output(kTraceFile, request.trace_file,
                 {job.file, request.cluster_file, job.model.config_path, request.out_file});
  });
  std::optional<engine::ModelInputs> inputs;
  if (!request.cluster_file.empty()) {
    return ranks.together([&]() -> std::string {
      if (!ranks.is_first()) return "";
      const planner::Cluster cluster =
          planner::with_budgets(planner::read_cluster(request.cluster_file), job.memory);
      const Job sized = with_usual_sizes(job, inputs, environment, reporter);
      const planner::Problem problem({sized, inputs->model(), engine::make_optimizer(job.optimizer)->state()},
                                     cluster);
      if (const std::string old = cluster.describe_old_cards(); !old.empty()) reporter.notice(old);
      return present(planner::plan_job(problem), problem, job, request, environment, reporter);
    });
  }

  // On the ranks that would train it, a job that names its data is planned as `strata train` plans it.
  engine::agree_on_job(ranks, job);
  Job sized;
  if (lacks_data(job) || (job.data.sequence_length && job.train.global_batch)) {
    sized = ranks.together([&] { return with_usual_sizes(job, inputs, environment, ranks.reporter()); });
  } else {
    ranks.together([&] { inputs.emplace(job, environment, ranks.reporter()); });
    const engine::SettledJob settled(job, job::JobUse::train, *inputs, environment, ranks);
    sized = job;
    sized.data.sequence_length = settled.job.data.sequence_length;
    sized.train.global_batch = settled.job.train.global_batch;
  }
  engine::RankDevice device(sized, Purpose::train, environment, ranks);
  planner::PlannedJob planned(sized, inputs->model(), engine::make_optimizer(job.optimizer)->state(),
                              Purpose::train, device.machines(), device.device());
  planned.simulate(device.device());
  return ranks.together([&] {
    return ranks.is_first()
               ? present(planned.findings(), planned.problem(), job, request, environment, reporter)
               : "";
  });
}

}  // namespace

int run_plan(const Invocation& invocation, const engine::Environment& process) {
  const auto print = [&](const Job& job, const engine::Environment& environment, Reporter& reporter) {
    print_result(plan(job, invocation, environment, reporter));
  };
  Console console = console_on_standard_error();
  return run_on_ranks(
      process, [&] { return invocation.read_job(); }, console, print);
}

}  // namespace strata::launcher
