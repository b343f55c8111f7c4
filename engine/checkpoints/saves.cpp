#include "engine/checkpoints/saves.h"

#include <algorithm>

#include "checkpoint/folder.h"
#include "core/clock.h"
#include "core/text.h"

namespace strata::engine {
namespace {

using checkpoint::ByLevel;
using checkpoint::kLevels;
using checkpoint::Level;

// A wait is worth a notice from this long, and this part of its step.
constexpr double kLongWaitSeconds = 0.1, kLongWaitShare = 0.1;

ByLevel<Job::Interval> intervals_of(const Job& job) {
  const Job::Checkpoint& keys = job.checkpoint;
  return {{keys.memory_every, keys.local_interval(), keys.every}};
}

bool any(const ByLevel<bool>& levels) {
  return std::count(levels.values.begin(), levels.values.end(), true) > 0;
}

// The run folder is always ready, since a stop can be requested at any step.
checkpoint::SaverOptions with_levels(checkpoint::SaverOptions options, const Job& job) {
  for (const Level level : kLevels)
    options.levels[level] = level == Level::run || intervals_of(job)[level].is_on();
  options.checks_run_folder = job.checkpoint.every.is_on() || !job.train.stop_after.is_zero() ||
                              job.train.time_limit > 0 || !job.checkpoint.keep_every.is_zero() ||
                              !job.data.phases.empty();
  options.keep = job.checkpoint.keep;
  return options;
}

struct Latest {
  int64_t step = 0;
  int64_t unix_seconds = 0;
  int64_t tokens = 0;
  double epochs = 0;
};

// Of each level, as the first rank sees them.
ByLevel<Latest> latest_saves(const checkpoint::Storage& storage, Ranks& ranks) {
  ByLevel<Latest> latest;
  ranks.together([&] {
    if (!ranks.is_first()) return;
    for (const Level level : kLevels) {
      const auto shelves = storage.shelves(level);
      if (shelves.empty()) continue;
      const auto all = checkpoint::checkpoints_at(*storage.files, shelves.front());
      if (all.empty()) continue;
      try {
        const checkpoint::Manifest manifest = checkpoint::read_manifest(*storage.files, all.front());
        latest[level] = {manifest.progress.step, manifest.unix_seconds, manifest.progress.tokens,
                         manifest.progress.epochs};
      } catch (const InputError&) {
        latest[level].step = checkpoint::step_of(all.front().filename().native()).value_or(0);
      }
    }
  });
  return ranks.of_first(latest);
}

}  // namespace

Saves::Saves(const Job& job, const RunLength& length, const checkpoint::Storage& storage,
             checkpoint::SaverOptions options, checkpoint::Manifest header, Engine& engine, Ranks& ranks,
             Observer& observer)
    : length_(length),
      engine_(engine),
      ranks_(ranks),
      observer_(observer),
      intervals_(intervals_of(job)),
      between_milestones_(job.checkpoint.keep_every),
      header_(std::move(header)),
      saver_(storage, ranks.group(), engine.share(), with_levels(std::move(options), job)) {
  // A level that is behind keeps its clock, or a job that fails often would never reach a long interval.
  const ByLevel<Latest> latest = latest_saves(storage, ranks);
  for (const Level level : kLevels) {
    const int64_t age = latest[level].step < header_.progress.step
                            ? static_cast<int64_t>(unix_seconds()) - latest[level].unix_seconds
                            : 0;
    started_[level] = Clock::now() - std::chrono::seconds(std::clamp<int64_t>(age, 0, INT32_MAX));
  }
  kept_step_ = latest[Level::run].step;

  // The job may have died while it copied a milestone out of a faster level.
  checkpoint::Progress since_kept = header_.progress;
  since_kept.before = {kept_step_, latest[Level::run].tokens, latest[Level::run].epochs};
  const bool is_from_another_run = kept_step_ == 0 && !job.checkpoint.resume.from.empty();
  if (is_from_another_run || kept_step_ >= since_kept.step || !length.is_due(between_milestones_, since_kept))
    return;
  engine.take_snapshot(saver_.begin_in_run_folder(header_of(header_.progress, /*is_milestone=*/true)));
  kept_step_ = since_kept.step;
}

// By the first rank's clock.
ByLevel<bool> Saves::due_by_time() {
  ByLevel<bool> due;
  bool is_timed = false;
  for (const Level level : kLevels) {
    const double seconds = intervals_[level].seconds;
    is_timed = is_timed || seconds > 0;
    due[level] =
        seconds > 0 && std::chrono::duration<double>(Clock::now() - started_[level]).count() >= seconds;
  }
  return is_timed ? ranks_.of_first(due) : due;
}

void Saves::after_step(const checkpoint::Progress& progress, bool is_sound, bool must_keep,
                       StepMetrics& metrics) {
  const Clock::time_point before = Clock::now();
  vouch(is_sound);
  report(saver_.poll());

  const bool may_save = is_sound || metrics.target_tokens == 0;  // such a step says nothing of the model

  // A time is no promise of a step, so such a save is put off rather than waited for.
  ByLevel<bool> due = due_by_time();
  for (const Level level : kLevels) {
    ByLevel<bool> alone;
    alone[level] = true;
    const bool is_wanted = owed_[level] || length_.is_due(intervals_[level].progress, progress);
    owed_[level] = is_wanted && !may_save;
    due[level] = may_save && (is_wanted || (due[level] && !saver_.must_wait(alone)));
  }
  const bool wants_milestone = owes_milestone_ || length_.is_due(between_milestones_, progress);
  const bool is_milestone = wants_milestone && (may_save || must_keep);
  owes_milestone_ = wants_milestone && !is_milestone;
  due[Level::run] = due[Level::run] || must_keep || is_milestone;
  if (due[Level::memory] && !due[Level::local] && !due[Level::run] && saver_.is_held_up_by_copies()) {
    due[Level::memory] = false;
    if (!std::exchange(said_skipping_, true)) {
      observer_.notice(fmt::format(
          "Storage is falling behind: a disk is still copying an earlier checkpoint out of shared memory, so "
          "step {} is not saved there. Such steps are skipped from now on without a notice.",
          progress.step));
    }
  }
  if (any(due)) start(progress, due, is_milestone);

  const double seconds = std::chrono::duration<double>(Clock::now() - before).count();
  double& waited = metrics.waits[static_cast<int>(WaitCause::checkpoint)];
  waited += seconds;
  metrics.step_seconds += seconds;
  if (waited < std::max(kLongWaitSeconds, kLongWaitShare * metrics.step_seconds) || !has_saved_ ||
      std::exchange(said_waiting_, true))
    return;
  observer_.notice(
      fmt::format("Storage is falling behind: step {} waited {:.1f} s for a checkpoint to be written. Save "
                  "less often, or set checkpoint.memory_every, so that disks copy from shared memory.",
                  progress.step, waited));
}

void Saves::start(const checkpoint::Progress& progress, ByLevel<bool> levels, bool is_milestone) {
  if (saver_.must_wait(levels)) report(saver_.wait(levels));
  engine_.take_snapshot(saver_.begin(header_of(progress, is_milestone), levels));
  if (levels[Level::run]) kept_step_ = progress.step;
  has_saved_ = true;
  for (const Level level : kLevels) {
    if (levels[level]) started_[level] = Clock::now();
  }
}

void Saves::keep(const checkpoint::Progress& progress) {
  if (progress.step == kept_step_) return;
  finish();
  engine_.take_snapshot(saver_.begin_in_run_folder(header_of(progress, /*is_milestone=*/false)));
  kept_step_ = progress.step;
}

checkpoint::Manifest Saves::header_of(const checkpoint::Progress& progress, bool is_milestone) const {
  checkpoint::Manifest header = header_;
  header.is_milestone = is_milestone;
  header.progress = progress;
  header.unix_seconds = static_cast<int64_t>(unix_seconds());
  return header;
}

void Saves::finish() {
  vouch(false);
  engine_.finish_updates();
  engine_.executor().idle_stream();  // which throws if a stream has failed, and would leave the save unfilled
  report(saver_.wait());
}

void Saves::report(const std::vector<checkpoint::Saved>& saves) {
  for (const checkpoint::Saved& saved : saves) {
    if (!saved.prune_fault.empty())
      observer_.notice("An old checkpoint could not be removed: " + saved.prune_fault);
    if (saved.level != Level::run) continue;
    observer_.fact("saved", fmt::format("step {}, to {}: {} in {:.3f} s", saved.step, saved.path.string(),
                                        format_bytes(saver_.bytes()), saved.seconds));
  }
}

}  // namespace strata::engine
