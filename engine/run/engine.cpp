#include "engine/run/engine.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "engine/run/optimizer.h"

namespace strata {

Engine::Engine(Device& device, const Model& model, const CompiledPlan& plan, const Teams& teams,
               const ReadParameter& initial_weights)
    : memory_(device, plan.programs),
      executor_(device, model, plan, memory_, teams),
      transfer_(model, plan, memory_) {
  transfer_.initialize(executor_.idle_stream(), initial_weights);
}

StepResult Engine::step(std::span<const Sequence> sequences, const Job::Optimizer& optimizer, double rate) {
  // Every micro-batch is scaled by the whole step's count, so how the step is cut does not matter.
  const int64_t targets = count_targets(sequences);
  const double scale = targets > 0 ? 1 / static_cast<double>(targets) : 0;
  const Results results = executor_.run(pending_update_ ? ProgramKind::steady_step : ProgramKind::first_step,
                                        {.sequences = sequences,
                                         .loss_scale = static_cast<float>(scale),
                                         .update = pending_update_.value_or(ops::AdamWCoefficients())});

  StepResult result = {.loss = results.loss_sum * scale,
                       .gradient_norm = std::sqrt(results.square_norm),
                       .target_tokens = targets};
  result.skipped = targets == 0 || !std::isfinite(result.loss) || !std::isfinite(result.gradient_norm);
  pending_update_.reset();
  if (!result.skipped)
    pending_update_ = adamw_coefficients(optimizer, rate, result.gradient_norm, ++updates_);
  return result;
}

double Engine::total_loss(std::span<const Sequence> sequences) {
  finish_updates();
  return executor_.run(ProgramKind::evaluate, {.sequences = sequences}).loss_sum;
}

std::span<const float> Engine::next_logits(const Sequence& sequence) {
  return executor_.run(ProgramKind::predict, {.sequences = {&sequence, 1}}).logits;
}

void Engine::read(const WeightRequest& request, const TakeValues& take) {
  STRATA_CHECK(!pending_update_);
  transfer_.read(executor_.idle_stream(), request, take);
}

void Engine::finish_updates() {
  if (pending_update_) executor_.run(ProgramKind::drain, {.update = *pending_update_});
  pending_update_.reset();
}

int64_t count_targets(std::span<const Sequence> sequences) {
  int64_t count = 0;
  for (const Sequence& sequence : sequences) {
    count += std::count_if(sequence.targets.begin(), sequence.targets.end(),
                           [](int32_t target) { return target != kNoTarget; });
  }
  return count;
}

}  // namespace strata
