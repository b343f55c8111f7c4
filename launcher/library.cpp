// strata::train, as a program outside Strata calls it.

#include <stdexcept>

#include "core/error.h"
#include "engine/commands.h"
#include "engine/folder/remembered.h"
#include "launcher/job_file.h"
#include "strata/strata.h"

namespace strata::launcher {
namespace {

class Callbacks : public engine::Observer {
 public:
  explicit Callbacks(const Training& training) : training_(training) {}

  void step_finished(const engine::StepMetrics& metrics) override {
    if (!training_.on_step) return;
    training_.on_step({.step = metrics.step,
                       .total_steps = metrics.total_steps,
                       .loss = metrics.loss,
                       .grad_norm = metrics.grad_norm,
                       .lr = metrics.lr,
                       .tokens_per_second = metrics.tokens_per_second,
                       .skipped = metrics.skipped});
  }

  void evaluated(int64_t step, const engine::Evaluation& evaluation) override {
    if (training_.on_evaluation)
      training_.on_evaluation({.step = step, .loss = evaluation.loss, .tokens = evaluation.tokens});
  }

  void notice(std::string_view text) override {
    if (training_.on_notice) training_.on_notice(text);
  }

 private:
  const Training& training_;
};

}  // namespace

}  // namespace strata::launcher

namespace strata {

TrainingResult train(const Training& training) {
  try {
    const Job job = training.job_file.empty() ? launcher::job_of_overrides(training.overrides)
                                              : launcher::read_job(training.job_file, training.overrides);
    engine::Environment environment = engine::Environment::from_process();
    environment.families = training.families;
    environment.should_stop = training.should_stop;
    launcher::Callbacks callbacks(training);
    return {.finished = engine::train(engine::with_remembered_settings(job), environment, callbacks) ==
                        engine::Ending::finished};
  } catch (const InputError& error) {
    throw std::invalid_argument(error.what());
  }
}

}  // namespace strata
