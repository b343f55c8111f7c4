#include "launcher/plan/planned_run.h"

#include <algorithm>
#include <cmath>
#include <sstream>
#include <utility>

#include "checkpoint/folder.h"
#include "core/cpu/cpu_device.h"
#include "core/file.h"
#include "engine/job/events.h"
#include "engine/job/settings_reader.h"
#include "engine/setup/agreement.h"
#include "engine/setup/defaults.h"
#include "launcher/job_file.h"
#include "launcher/plan/plan_view.h"
#include "launcher/plan/planned_model.h"
#include "launcher/plan/profile.h"
#include "models/build_model.h"

namespace strata::planner {
namespace {

constexpr double kLeastStepFlops = 2e10;
constexpr double kEffortOnCpus = 0.125;  // whose jobs are small

// A resumed run mentions a plan that is this much faster than its own, which takes more than a profile's
// noise.
constexpr double kGainToMention = 1.15;

constexpr int64_t kMostMetricsBytes = int64_t{1} << 20;  // of the file's end

bool leaves_choices(const Job& job) {
  const Job::Parallel& keys = job.parallel;
  if (keys.schedule == Order::round_robin) return false;  // whose segments and waves the engine times itself
  const bool has_layout = keys.stages.empty() ? keys.data && keys.tensor && keys.pipeline
                                              : keys.stages.front().layers.has_value();
  return !(has_layout && keys.zero && keys.schedule && job.train.micro_batch);
}

// The job with the layout and the micro-batch of the run in its folder.
Job as_it_ran(Job job) {
  const Job ran = read_job(job.output / "job.yaml");
  // The folder records what these three came to, which need not be what was asked.
  const Job::Parallel asked = std::exchange(job.parallel, ran.parallel);
  if (asked.shard_group == 0) job.parallel.shard_group = 0;
  if (asked.sequence) job.parallel.sequence = asked.sequence;
  if (asked.wave) job.parallel.wave = asked.wave;
  job.train.micro_batch = ran.train.micro_batch;
  job.train.precision = ran.train.precision;
  return job;
}

Findings search_on_all(const JobProblem& problem, const Cluster& cluster, bool must_fit = true) {
  Problem all = problem.problem();
  all.uses_all_cards = true;
  return search(all, cluster,
                {.threads = usable_cores(),
                 .effort = problem.slots().front().card->is_cpu() ? kEffortOnCpus : 1,
                 .must_fit = must_fit});
}

bool uses_all(const Findings& findings, const JobProblem& problem) {
  return !findings.plans.empty() && findings.plans.front().prediction.memory.size() == problem.slots().size();
}

struct Chosen {
  Job job;
  Outcome outcome;
};

// The plan that the folder's run has trained with, if it still fits these ranks and the job's keys allow it.
std::optional<Chosen> earlier_plan(const Job& job, const Model& model, const Cluster& cluster) {
  std::error_code error;
  if (job.checkpoint.resume.never || std::filesystem::file_size(job.output / "metrics.jsonl", error) == 0 ||
      error)
    return {};
  try {
    const JobProblem problem(as_it_ran(job), model, cluster);
    const Findings findings = search_on_all(problem, cluster);
    if (!uses_all(findings, problem)) return {};
    Job kept = problem.job_for(findings.plans.front().choice);
    const Json asked = planned_keys(job), keys = planned_keys(kept);
    for (const auto& [section, members] : *asked.object()) {
      for (const auto& [name, value] : *members.object()) {
        const Json* had = keys.find(section)->find(name);
        if (had == nullptr || had->dump() != value.dump()) return {};
      }
    }
    return Chosen{std::move(kept), findings.plans.front()};
  } catch (const InputError&) {
    return {};
  }
}

// Tiers and recomputation change no result, so the engine may still give way to the memory that is free. But
// left to itself it recomputes before it offloads.
Json keys_to_fix(Chosen chosen) {
  const Settings& settings = chosen.outcome.choice.settings;
  chosen.job.offload = {};
  if (settings.offloads || settings.recompute != Recompute::none)
    chosen.job.offload.recompute = settings.recompute;
  chosen.job.train.precision.reset();
  return planned_keys(chosen.job);
}

// The median of the last steps, or 0. A run's first step applies no update, and warms everything up.
double measured_step_seconds(const std::filesystem::path& path) {
  const File file = File::open(path);
  std::string text(std::min(file.size(), kMostMetricsBytes), ' ');
  file.read_at(file.size() - std::ssize(text), text.data(), std::ssize(text));
  std::istringstream lines(text.substr(text.find('\n') + 1));
  std::vector<double> seconds;
  for (std::string line; std::getline(lines, line);) {
    const Json row = Json::parse(line, path.string());
    if (const Json* step = row.find("step_seconds"); step != nullptr && step->real() != nullptr)
      seconds.push_back(*step->real());
  }
  std::sort(seconds.begin(), seconds.end());
  return seconds.empty() ? 0 : seconds[seconds.size() / 2];
}

// The engine settles the defaults again, and gives their facts and notices then.
struct ProgressOnly : Reporter {
  explicit ProgressOnly(Reporter& target) : target(target) {}
  void waiting(std::string_view text) override { target.waiting(text); }
  void progress(std::string_view task, int64_t done_bytes, int64_t total_bytes) override {
    target.progress(task, done_bytes, total_bytes);
  }

  Reporter& target;
};

}  // namespace

PlannedRun::PlannedRun(Job job, const Environment& environment, Reporter& reporter)
    : job_(std::move(job)), environment_(environment), ranks_(environment.world, reporter) {
  if (std::ranges::min(ranks_.share(is_worth_planning() ? 1 : 0)) == 0) {
    model_.reset();
    return;
  }
  if (ranks_.size() == 1) return;
  agree_on_job(ranks_, job_);
  if (!leaves_choices(job_) || !load_profile()) return;

  // Each rank's own budget is in its card.
  Job common = with_step_size();
  common.memory = {.host = std::ranges::min(ranks_.share(job_.memory.host.value_or(INT64_MAX)))};
  const std::string keys =
      ranks_.together([&] { return ranks_.is_first() ? choose_keys(common).dump() : ""; });
  const auto origins = job_.origins;
  apply_settings(from_json(Json::parse(ranks_.group().all_gather(keys).front(), "the plan")), {}, job_);
  for (const auto& [key, origin] : origins) job_.origins[key] = origin;
}

// The job with the batch and the sequence length that the engine will give it.
Job PlannedRun::with_step_size() {
  Job job = job_;
  if (job.train.global_batch && job.data.sequence_length) return job;
  if (ranks_.share(EventLog(job.output).last_step()).front() > 0) {
    const Job ran = ranks_.together([&] { return read_job(job.output / "job.yaml"); });
    if (!job.train.global_batch) job.train.global_batch = ran.train.global_batch;
    if (!job.data.sequence_length) job.data.sequence_length = ran.data.sequence_length;
    return job;
  }
  ProgressOnly reporter(ranks_.reporter());
  Ranks quiet(environment_.world, reporter);
  std::optional<checkpoint::Manifest> named;
  ModelInputs inputs = quiet.together([&] {
    FileSystem& files = real_file_system();
    if (const std::filesystem::path& from = job.checkpoint.resume.from; !from.empty())
      named = checkpoint::read_manifest(files, checkpoint::newest_at(files, from));
    return ModelInputs(job, environment_, quiet.reporter());
  });
  return SettledJob(job, JobUse::train, inputs, environment_, quiet, named ? &*named : nullptr).job;
}

bool PlannedRun::is_worth_planning() {
  try {
    Reporter silent;  // the engine reads the model again, and gives its notices then
    validate(job_, JobUse::train);
    if (job_.device == DeviceChoice::cuda_emulated) return false;
    model_ = split_model(read_model(job_, environment_, silent).model(), {});
    const auto tokens = static_cast<double>(job_.train.global_batch.value_or(kUsualBatch) *
                                            resolve_sequence_length(job_, *model_, silent));
    return 6 * static_cast<double>(model_->parameter_count()) * tokens >= kLeastStepFlops;
  } catch (const Error&) {
    return false;
  }
}

bool PlannedRun::load_profile() {
  if (cluster_) return true;
  Reporter silent;
  Ranks quiet(environment_.world, silent);
  Machines machines(job_, environment_, quiet);
  if (!std::ranges::is_sorted(machines.rank_of_slot())) {
    ranks_.reporter().notice(
        "The ranks of a host are not numbered in a row, so the planner is not used. Start mpirun without "
        "--map-by node.");
    model_.reset();
    return false;
  }
  cluster_ = machines.stored_profile();
  return true;
}

// None where nothing fits or the keys are faulty: the engine then tries its own way, or says why not.
Json PlannedRun::choose_keys(Job job) {
  try {
    Reporter silent;
    job.data.sequence_length = resolve_sequence_length(job, *model_, silent);
    const JobProblem problem(job, *model_, *cluster_);
    const Findings findings = search_on_all(problem, *cluster_);
    Reporter& reporter = ranks_.reporter();
    const bool is_found = uses_all(findings, problem);
    const double seconds = is_found ? findings.plans.front().prediction.step_seconds : HUGE_VAL;
    if (const std::optional<Chosen> earlier = earlier_plan(job, *model_, *cluster_)) {
      const double own = earlier->outcome.prediction.step_seconds;
      reporter.fact("planner",
                    fmt::format("keeps the plan that the run had, and predicts {:.3g} s a step", own));
      if (own > kGainToMention * seconds)
        reporter.notice(
            fmt::format("Another plan would take {:.3g} s a step, but change the order of sums. To go on "
                        "with it, train the job "
                        "that strata plan --out writes.",
                        seconds));
      return keys_to_fix(*earlier);
    }
    if (!is_found) return Json::Object{};
    reporter.fact("planner", fmt::format("chose among {} simulated plans, and predicts {:.3g} s a step",
                                         findings.simulated, seconds));
    return keys_to_fix({problem.job_for(findings.plans.front().choice), findings.plans.front()});
  } catch (const InputError&) {
    return Json::Object{};
  }
}

// The run is over and saved, so nothing that goes wrong here fails it.
void PlannedRun::compare() {
  try {
    if (!model_ || !load_profile() || !ranks_.is_first()) return;
    const double measured = measured_step_seconds(job_.output / "metrics.jsonl");
    if (measured == 0) return;
    const Job ran = read_job(job_.output / "job.yaml");
    const JobProblem problem(ran, *model_, *cluster_);
    const Findings findings = search_on_all(problem, *cluster_, false);
    if (findings.plans.empty()) return;
    const double predicted = findings.plans.front().prediction.step_seconds;
    ranks_.reporter().fact("step time", fmt::format("predicted {:.3g} s, measured {:.3g} s ({:+.0f}%)",
                                                    predicted, measured, 100 * (measured / predicted - 1)));
  } catch (const Error& error) {
    ranks_.reporter().notice(fmt::format("The step time was not predicted. {}", error.what()));
  }
}

}  // namespace strata::planner
