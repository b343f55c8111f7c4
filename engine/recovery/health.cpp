#include "engine/recovery/health.h"

#include <cmath>

#include "core/text.h"
#include "engine/recovery/diagnosis.h"

namespace strata::engine {
namespace {

constexpr int64_t kSmoothedSteps = 10;

// No model that is learning stays above both a blind guess's loss and this multiple of its first.
constexpr double kRuinFactor = 2;

}  // namespace

Health::Health(const PreparedJob& prepared, const RunLength& length, Engine& engine, Ranks& ranks,
               Observer& observer, int64_t first_step)
    : job_(prepared.job()),
      length_(length),
      plan_(prepared.plan()),
      engine_(engine),
      ranks_(ranks),
      observer_(observer),
      compared_step_(first_step),
      last_sound_step_(first_step) {}

void Health::tell(std::string_view kind, const std::string& text, Json::Object fields) {
  observer_.notice(text);
  fields.emplace_back("cause", text);
  if (ranks_.is_first()) EventLog(job_.output).add(kind, fields);
}

// Only the first of several in a row is looked into.
void Health::mention_skip(const StepResult& result, Loader& loader, Range batch,
                          const checkpoint::Progress& done) {
  if (result.target_tokens == 0)
    return observer_.notice(fmt::format("Step {} has no target tokens, and is skipped.", done.step));
  std::string text = fmt::format("Step {} is skipped: its loss is {} and its gradient norm {}.", done.step,
                                 result.loss, result.gradient_norm);
  if (done.skipped_in_a_row == 1) text += explain_bad_step(engine_, plan_, result, loader, batch, ranks_);
  tell("skip", text, {{"step", done.step}});
}

std::optional<Rollback> Health::judge(const StepMetrics& metrics, checkpoint::Progress& done) {
  if (done.first_loss == 0 && !metrics.skipped) done.first_loss = metrics.loss;
  if (std::optional<Rollback> spike = look_for_spike(metrics, done)) return spike;
  if (ranks_.size() == 1) return std::nullopt;

  const Job::Interval every = job_.recovery.compare_every;
  const bool is_due =
      every.seconds > 0
          ? ranks_.of_first(Clock::now() - compared_at_ >= std::chrono::duration<double>(every.seconds))
          : length_.is_due(every.progress, done);
  return is_due ? look_for_divergence(done.step) : std::nullopt;
}

bool Health::is_sound(double loss, const checkpoint::Progress& done) const {
  const double blind_guess = std::log(static_cast<double>(engine_.model().vocabulary_size));
  return loss <= std::max(blind_guess, kRuinFactor * done.first_loss);  // false for NaN
}

Rollback Health::blow_up(const std::string& cause) const {
  return {Rollback::Kind::blow_up,
          {cause + " No model is exported. A lower optimizer.lr or a longer warm-up often helps."},
          last_sound_step_};
}

std::optional<Rollback> Health::limit_bad_steps(const StepMetrics& metrics,
                                                const checkpoint::Progress& done) {
  if (is_sound(metrics, done)) {
    last_sound_step_ = done.step - 1;
    ruined_in_a_row_ = 0;
    return std::nullopt;
  }
  if (metrics.target_tokens == 0) return std::nullopt;
  const int64_t most = job_.recovery.max_skipped_steps;
  if (metrics.skipped && done.skipped_in_a_row >= most) {
    return blow_up(
        fmt::format("The job stops at step {}, after {} in a row that gave no finite gradient "
                    "(recovery.max_skipped_steps).",
                    done.step, count_of(done.skipped_in_a_row, "step")));
  }
  if (++ruined_in_a_row_ < std::max(most, kSmoothedSteps)) return std::nullopt;
  return blow_up(
      fmt::format("The run has diverged: its loss began at {:.4g}, has been far above that for {}, and is "
                  "{:.4g} at step {}.",
                  done.first_loss, count_of(ruined_in_a_row_, "step"), metrics.loss, done.step));
}

std::optional<Rollback> Health::judge_result(double loss, double held_out_loss,
                                             const checkpoint::Progress& done) const {
  if (done.updates == 0) return blow_up("Every step was skipped, so nothing has been trained.");
  if (done.skipped_in_a_row > 1)
    return blow_up(fmt::format("The run has diverged: its last {} gave no finite gradient.",
                               count_of(done.skipped_in_a_row, "step")));
  if (std::optional<Rollback> ruin = judge_stop(loss, done)) return ruin;
  if (!std::isfinite(held_out_loss))
    return blow_up(fmt::format("The run has diverged: its held-out loss is {}.", held_out_loss));
  return std::nullopt;
}

std::optional<Rollback> Health::judge_stop(double loss, const checkpoint::Progress& done) const {
  if (is_sound(loss, done)) return std::nullopt;
  return blow_up(fmt::format("The run has diverged: its loss began at {:.4g}, and is {:.4g} after step {}.",
                             done.first_loss, loss, done.step));
}

// The update before the step may be what did the harm.
std::optional<Rollback> Health::look_for_spike(const StepMetrics& metrics, checkpoint::Progress& done) const {
  if (metrics.skipped) return std::nullopt;
  const double usual = done.smoothed_loss, factor = job_.recovery.spike_factor;
  if (factor > 0 && usual > 0 && done.updates > kSmoothedSteps && metrics.loss > factor * usual) {
    return Rollback{
        Rollback::Kind::spike,
        {fmt::format(
            "The loss of step {} is {:.4g}, against a recent mean of {:.4g} (recovery.spike_factor).",
            done.step, metrics.loss, usual)},
        done.step - 2};
  }
  done.smoothed_loss +=
      (metrics.loss - usual) / static_cast<double>(usual > 0 ? std::min(done.updates, kSmoothedSteps) : 1);
  return std::nullopt;
}

std::optional<Rollback> Health::look_for_divergence(int64_t step) {
  if (step == compared_step_ || !job_.recovery.compare_every.is_on() || !has_replicas(plan_.plan.layout))
    return std::nullopt;
  if (std::optional<Failure> failure = compare_replicas(engine_, plan_, ranks_))
    return Rollback{Rollback::Kind::divergence, *std::move(failure), compared_step_};
  compared_step_ = step;
  compared_at_ = Clock::now();
  return std::nullopt;
}

}  // namespace strata::engine
