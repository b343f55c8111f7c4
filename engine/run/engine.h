#pragma once

#include <optional>
#include <span>

#include "engine/run/executor.h"
#include "engine/run/state_transfer.h"

namespace strata {

struct StepResult {
  double loss = 0;  // the mean over the target tokens
  double gradient_norm = 0;
  int64_t target_tokens = 0;
  bool skipped = false;  // the loss or the norm was not finite, or there were no targets
};

// A rank's part of a model's state, and what can be done with it. A step's update is applied during the next
// step. All ranks make the same calls with the same sequences, and get the same results; only `read` is
// local.
class Engine {
 public:
  // Keeps references to the first four.
  Engine(Device& device, const Model& model, const CompiledPlan& plan, const Teams& teams,
         const ReadParameter& initial_weights);

  StepResult step(std::span<const Sequence> sequences, const Job::Optimizer& optimizer, double rate);

  // The sum over the target tokens.
  double total_loss(std::span<const Sequence> sequences);

  // Of the token after the sequence. Valid until the next call.
  std::span<const float> next_logits(const Sequence& sequence);

  // Applies the pending update, if there is one.
  void finish_updates();

  // As StateTransfer::read, after finish_updates.
  void read(const WeightRequest& request, const TakeValues& take);

  Executor& executor() { return executor_; }

 private:
  Memory memory_;
  Executor executor_;  // after memory_, so that its streams end first
  StateTransfer transfer_;
  std::optional<ops::AdamWCoefficients> pending_update_;
  int64_t updates_ = 0;
};

int64_t count_targets(std::span<const Sequence> sequences);

}  // namespace strata
