#include "engine/recovery/go_back.h"

#include <algorithm>

#include "checkpoint/folder.h"
#include "checkpoint/search.h"

namespace strata::engine {
namespace {

constexpr int64_t kMostSpikes = 3;  // at one place in the data

// The step before which the run cannot go back. That is 0 until a checkpoint has been pruned, unless the job
// names one of the run's own.
int64_t oldest_step(const Job& job, const checkpoint::Storage& storage, Ranks& ranks) {
  const int64_t own = ranks.together([&] {
    const std::filesystem::path home = storage.home(checkpoint::Level::run);
    const std::vector<int64_t> steps = checkpoint::list_steps(*storage.files, home);
    for (const int64_t step : steps) {
      std::error_code absent;
      if (std::filesystem::equivalent(home / checkpoint::name_of_step(step), job.checkpoint.resume.from,
                                      absent))
        return step;
    }
    return job.checkpoint.keep > 0 && std::ssize(steps) >= job.checkpoint.keep ? steps.back() : 0;
  });
  return ranks.of_first(own);
}

// Joins it with those that it touches, and gives the whole.
RunRecord::SkippedData add_skipped_data(std::vector<RunRecord::SkippedData>& all,
                                        RunRecord::SkippedData skipped) {
  std::erase_if(all, [&](const RunRecord::SkippedData& other) {
    if (other.end < skipped.first || other.first > skipped.end) return false;
    skipped = {std::min(skipped.first, other.first), std::max(skipped.end, other.end),
               skipped.spikes + other.spikes};
    return true;
  });
  all.insert(std::ranges::upper_bound(all, skipped.first, {}, &RunRecord::SkippedData::first), skipped);
  return skipped;
}

[[noreturn]] void fail_from_divergence(const Rollback& rollback, const Job& job,
                                       const checkpoint::Storage& storage, RunFolder* folder, Ranks& ranks) {
  Failure failure = rollback.failure;
  failure.cause += fmt::format(" They last agreed at step {}, ", rollback.last_sound_step);
  if (oldest_step(job, storage, ranks) > rollback.last_sound_step) {
    if (folder != nullptr) folder->mark_suspect();
    ranks.give_up(failure.cause +
                  "and every checkpoint is later and may hold the fault. Raise checkpoint.keep, or lower "
                  "recovery.compare_every.");
  }
  checkpoint::tidy(storage, rollback.last_sound_step, ranks.group(), ranks.reporter());
  failure.cause += "so the next start uses no later checkpoint.";
  if (ranks.is_first()) ranks.vitals().fail(failure);
  throw Shared<Error>("{}", failure.cause);
}

}  // namespace

void go_back(const Rollback& rollback, Range suspect_samples, const Job& job,
             const checkpoint::Storage& storage, RunFolder* folder, Ranks& ranks) {
  if (rollback.kind == Rollback::Kind::divergence)
    fail_from_divergence(rollback, job, storage, folder, ranks);
  if (rollback.kind == Rollback::Kind::blow_up) {
    checkpoint::tidy(storage, rollback.last_sound_step, ranks.group(), ranks.reporter());
    ranks.together([&] {
      if (folder == nullptr) return;
      const std::vector<int64_t> kept =
          checkpoint::list_steps(*storage.files, storage.home(checkpoint::Level::run));
      // The hosts' levels may hold any sound step.
      const bool saves_on_hosts =
          job.checkpoint.memory_every.is_on() || job.checkpoint.local_interval().is_on();
      folder->forget_start_unless_saved(saves_on_hosts ? rollback.last_sound_step
                                        : kept.empty() ? 0
                                                       : kept.front());
    });
    ranks.give_up(rollback.failure.cause);
  }

  std::vector<RunRecord::SkippedData> skipped_data =
      folder != nullptr ? folder->record().skipped_data : std::vector<RunRecord::SkippedData>();
  const RunRecord::SkippedData skipped =
      ranks.of_first(add_skipped_data(skipped_data, {suspect_samples.first, suspect_samples.end()}));
  if (skipped.spikes > kMostSpikes) {
    ranks.give_up(
        fmt::format("{} The run has gone back {} times there, so other data does not help. A lower "
                    "optimizer.lr often does.",
                    rollback.failure.cause, kMostSpikes));
  }
  checkpoint::tidy(storage, std::max(rollback.last_sound_step, oldest_step(job, storage, ranks)),
                   ranks.group(), ranks.reporter());
  const std::string text = fmt::format("{} The run goes back, and will pass over samples {} to {}.",
                                       rollback.failure.cause, skipped.first, skipped.end - 1);
  ranks.together([&] {
    if (folder == nullptr) return;
    folder->set_skipped_data(skipped_data);
    const EventLog events(job.output);
    events.add("rollback", {{"step", events.last_step() + 1}, {"cause", text}});
    ranks.reporter().notice(text);
  });
}

}  // namespace strata::engine
