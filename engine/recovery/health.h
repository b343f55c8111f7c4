#pragma once

#include <chrono>
#include <optional>

#include "engine/folder/events.h"
#include "engine/loader.h"
#include "engine/observer.h"
#include "engine/run_length.h"
#include "engine/setup/prepared_job.h"

namespace strata::engine {

// A reason to distrust the state after some step.
struct Rollback {
  enum class Kind : uint8_t {
    spike,
    divergence,  // of replicas
    blow_up,     // the model is ruined
  };

  Kind kind = Kind::spike;
  Failure failure;
  int64_t last_sound_step = 0;
};

// Judges each step of a run, and tells the user and events.jsonl. All ranks make the same calls, and get the
// same answers.
class Health {
 public:
  // Keeps references to the first five.
  Health(const PreparedJob& prepared, const RunLength& length, Engine& engine, Ranks& ranks,
         Observer& observer, int64_t first_step);

  // Right after a step that was skipped, which `done` includes.
  void mention_skip(const StepResult& result, Loader& loader, Range batch, const checkpoint::Progress& done);

  // After each step, and before it is saved. Updates the smoothed loss.
  std::optional<Rollback> judge(const StepMetrics& metrics, checkpoint::Progress& done);

  // Whether this is the loss of a model that is not ruined: finite, and not both above a blind guess's and
  // far above that of the run's first step.
  bool is_sound(double loss, const checkpoint::Progress& done) const;
  bool is_sound(const StepMetrics& metrics, const checkpoint::Progress& done) const {
    return !metrics.skipped && is_sound(metrics.loss, done);
  }

  // After a step has been recorded: too many in a row that were not sound end the run.
  std::optional<Rollback> limit_bad_steps(const StepMetrics& metrics, const checkpoint::Progress& done);

  // Before the export. `loss` is the final model's on a batch that it has trained on, and `held_out_loss` its
  // last evaluation, or 0.
  std::optional<Rollback> judge_result(double loss, double held_out_loss,
                                       const checkpoint::Progress& done) const;

  // The same before a stop, whose checkpoint the next start would trust.
  std::optional<Rollback> judge_stop(double loss, const checkpoint::Progress& done) const;

  // Also due before the run stops or finishes: a resume would give all replicas the same weights, right or
  // wrong.
  std::optional<Rollback> look_for_divergence(int64_t step);

 private:
  using Clock = std::chrono::steady_clock;

  void tell(std::string_view kind, const std::string& text, Json::Object fields);
  std::optional<Rollback> look_for_spike(const StepMetrics& metrics, checkpoint::Progress& done) const;
  Rollback blow_up(const std::string& cause) const;

  const Job& job_;
  const RunLength& length_;
  const planner::CompiledPlan& plan_;
  Engine& engine_;
  Ranks& ranks_;
  Observer& observer_;
  int64_t compared_step_;
  int64_t last_sound_step_;  // whose update a later step has found sound
  int64_t ruined_in_a_row_ = 0;
  Clock::time_point compared_at_ = Clock::now();
};

}  // namespace strata::engine
