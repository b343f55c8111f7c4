#include "job/phases.h"

#include <algorithm>

#include "core/error.h"
#include "job/run_point.h"

namespace strata::job {
namespace {

// An epoch is as many sequences as all sources have, so it would change its size in mid-run.
void refuse_epochs(const Job& job) {
  const auto refuse = [&](const std::string& key) {
    throw InputError(
        "{} counts epochs, which have no one size where data.phases changes the sources. Count "
        "tokens or steps.",
        key);
  };
  if (job.train.epochs) refuse(job.locate("train.epochs"));
  const std::pair<const char*, RunPoint> points[] = {
      {"train.batch_ramp", job.train.batch_ramp ? job.train.batch_ramp->until : RunPoint()},
      {"train.eval_every", job.train.eval_every},
      {"train.stop_after", job.train.stop_after},
      {"optimizer.warmup_steps", job.optimizer.warmup_steps},
      {"optimizer.decay_steps", job.optimizer.decay_steps.value_or(0)},
      {"checkpoint.every", job.checkpoint.every.progress},
      {"checkpoint.keep_every", job.checkpoint.keep_every}};
  for (const auto& [key, point] : points) {
    if (point.unit == RunPoint::Unit::epochs) refuse(job.locate(key));
  }
  for (int phase = 1; phase <= std::ssize(job.data.phases); ++phase) {
    if (job.data.phases[phase - 1].from.unit == RunPoint::Unit::epochs)
      refuse(locate_phase(job, phase) + ".from");
  }
}

}  // namespace

RunPoint budget_of(const Job& job) {
  if (job.train.epochs) return {*job.train.epochs, RunPoint::Unit::epochs};
  if (job.train.tokens) return {static_cast<double>(*job.train.tokens), RunPoint::Unit::tokens};
  return job.train.steps.value_or(0);
}

Job in_phase(Job job, int phase) {
  for (int number = 1; number <= phase; ++number) {
    const Job::Data::Phase& later = job.data.phases.at(number - 1);
    const auto take = [&](const char* key, Auto<int64_t>& value, const std::optional<int64_t>& given) {
      if (!given) return;
      value = given;
      job.origins[key] = locate_phase(job, number);
    };
    take("data.sequence_length", job.data.sequence_length, later.sequence_length);
    take("train.global_batch", job.train.global_batch, later.global_batch);
    take("train.micro_batch", job.train.micro_batch, later.micro_batch);
    if (later.train.empty()) continue;
    job.data.train.clear();
    job.data.train_sources = later.train;
    job.origins["data.train"] = locate_phase(job, number);
  }
  return job;
}

std::string locate_phase(const Job& job, int phase) {
  return fmt::format("{}[{}]", job.locate("data.phases"), phase - 1);
}

void check_phases(const Job& job) {
  const std::vector<Job::Data::Phase>& phases = job.data.phases;
  for (int phase = 2; phase <= std::ssize(phases); ++phase) {
    const RunPoint &from = phases[phase - 1].from, &before = phases[phase - 2].from;
    if (from.unit != before.unit || from.amount > before.amount) continue;
    throw InputError(
        "{} starts at {}, and so overlaps the phase before it, which starts at {}. List the phases "
        "in their order; each lasts until the next.",
        locate_phase(job, phase), to_text(from), to_text(before));
  }
  if (std::ranges::any_of(phases, [](const Job::Data::Phase& phase) { return !phase.train.empty(); }))
    refuse_epochs(job);
  if (const auto& ramp = job.train.batch_ramp;
      ramp && job.train.global_batch && ramp->from >= *job.train.global_batch) {
    throw InputError(
        "{} starts from {} sequences, but it rises to train.global_batch, which is {}. Start from "
        "fewer, or raise that.",
        job.locate("train.batch_ramp"), ramp->from, *job.train.global_batch);
  }
}

}  // namespace strata::job
