#include "engine/phases.h"

#include <algorithm>

#include "core/text.h"
#include "engine/run_length.h"
#include "job/phases.h"
#include "job/run_point.h"

namespace strata::engine {
namespace {

bool has_same_steps(const Job& a, const Job& b) {
  return a.data.sequence_length == b.data.sequence_length && a.train.global_batch == b.train.global_batch &&
         a.train.micro_batch == b.train.micro_batch;
}

}  // namespace

Phases::Phases(SettledJob& settled, const checkpoint::Manifest* checkpoint, Ranks& ranks)
    : whole_(settled.job),
      current_(checkpoint != nullptr ? phase_after(checkpoint->progress, whole_) : 0),
      job_(in_phase(whole_, current_)) {
  for (int phase = 0; phase <= std::ssize(whole_.data.phases); ++phase)
    samples_.push_back(settled.open_samples(in_phase(whole_, phase), ranks));
  if (checkpoint == nullptr ||
      !has_same_steps(in_phase(whole_, phase_after(checkpoint->progress.before, whole_)), job_))
    return;
  same_steps_ = *checkpoint;
  for (checkpoint::SavedSetting& setting : same_steps_->settings) {
    const bool is_of_phases = setting.key == "data.sequence_length" || setting.key == "train.global_batch";
    if (is_of_phases && setting.value == whole_.text_of(setting.key))
      setting.value = job_.text_of(setting.key);
  }
}

bool Phases::has_order(const checkpoint::DataOrder& order) const {
  return std::ranges::any_of(samples_, [&](const auto& each) { return each->order().is_same_as(order); });
}

Pacing Phases::pacing(const checkpoint::Progress& done) const {
  std::vector<Pacing::Phase> phases;
  for (const std::unique_ptr<Samples>& each : samples_) {
    const Job job = in_phase(whole_, static_cast<int>(phases.size()));
    phases.push_back(
        {*job.train.global_batch,
         done.format_1_pace ? format_1_tokens_per_sequence(job, *each) : each->tokens_per_sequence(),
         each->sequences_per_epoch()});
  }
  return {whole_, std::move(phases)};
}

// One past the last phase stands for the end.
int64_t Phases::steps_before(const Pacing& pacing, int phase) const {
  if (phase == 0) return 0;
  return pacing
      .estimate({}, phase < std::ssize(samples_) ? whole_.data.phases[phase - 1].from : budget_of(whole_))
      .mark.steps;
}

void Phases::check(const Pacing& pacing, const PreparedJob& prepared, Ranks& ranks) const {
  const int last = static_cast<int>(samples_.size()) - 1;
  for (int phase = 1; phase <= last; ++phase) {
    const int64_t first = steps_before(pacing, phase), end = steps_before(pacing, phase + 1);
    if (first >= end) {
      throw Shared<InputError>(
          "{} starts at {}, which is after step {}, but {} after step {}, so it would get no step. Let it "
          "start "
          "earlier, or remove it.",
          locate_phase(whole_, phase), to_text(whole_.data.phases[phase - 1].from), first,
          phase == last ? "the run ends" : "the next phase overlaps it, and starts", end);
    }
    Job job = in_phase(whole_, phase);
    job.train.batch_ramp.reset();  // which does nothing in a phase whose batch is no larger
    if (phase <= current_ || has_same_steps(job, in_phase(whole_, phase - 1))) continue;
    ranks.together([&] { validate(job, job::JobUse::train); });
    prepared.check_could_plan(job, locate_phase(whole_, phase));
  }
}

void Phases::describe(const Pacing& pacing, Reporter& reporter) const {
  for (int phase = 0; samples_.size() > 1 && phase < std::ssize(samples_); ++phase) {
    const Job job = in_phase(whole_, phase);
    const bool is_exact = budget_of(whole_).unit == job::RunPoint::Unit::steps &&
                          std::ranges::none_of(whole_.data.phases, [](const auto& each) {
                            return each.from.unit == job::RunPoint::Unit::tokens ||
                                   each.from.unit == job::RunPoint::Unit::epochs;
                          });
    reporter.fact(
        "phase", fmt::format("{}steps {} to {}{}: {} of {} tokens a step, from {}", is_exact ? "" : "about ",
                             steps_before(pacing, phase) + 1, steps_before(pacing, phase + 1),
                             phase == current_ ? " (now)" : "", count_of(*job.train.global_batch, "sequence"),
                             *job.data.sequence_length, samples_[phase]->describe()));
  }
}

Job Phases::as_asked(Job resolved) const {
  resolved.data = whole_.data;
  resolved.train.global_batch = whole_.train.global_batch;
  return resolved;
}

Job Phases::for_job_file(Job resolved) const {
  if (whole_.data.phases.empty()) return resolved;
  resolved.train.micro_batch = whole_.train.micro_batch;
  resolved.parallel = whole_.parallel;
  resolved.offload = whole_.offload;
  return resolved;
}

}  // namespace strata::engine
