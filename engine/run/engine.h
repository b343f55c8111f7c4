#pragma once

#include <optional>
#include <span>

#include "engine/objectives/objective.h"
#include "engine/run/executor.h"
#include "engine/run/state_transfer.h"
#include "job/job.h"

namespace strata::engine {

struct StepResult {
  double loss = 0;  // the mean over the target tokens
  double gradient_norm = 0;
  int64_t target_tokens = 0;
  bool skipped = false;  // the loss or the norm was not finite, or there were no targets
  WaitSeconds waits = {};
  int spoilt_group = -1;  // the last whose gradient is not finite, and so the first that backward spoilt
  Routing routing;
};

struct EngineOptions {
  uint64_t seed = 0;  // of stochastic rounding
  Job::Optimizer optimizer;
  double router_loss = 0;  // its weight
  double router_bias_rate = 0;
  double z_loss = 0;
  HostOptions host;
  offload::StoreOptions store;           // without its size
  std::shared_ptr<SharedMemory> shared;  // of the programs' shared_bytes, if they have any
  models::ReadQuantized quantized;       // the initial weights as their files hold them, if they have files
};

// A rank's part of a model's state, and what can be done with it. A step's update is applied during the next
// step. All ranks make the same calls, and get the same results; only `read` is
// local.
class Engine {
 public:
  // Keeps references to the first four, and to `reporter`. Without `initial_weights`, all state is zero.
  Engine(Device& device, const Model& model, const planner::CompiledPlan& plan,
         const ProcessGroups& process_groups, const EngineOptions& options,
         const models::ReadParameter& initial_weights, Reporter& reporter);

  // In these two, `sequences` are those of all ranks. With `totals`, the others' may be empty.
  StepResult step(std::span<const Sequence> sequences, double rate,
                  const std::optional<BatchTotals>& totals = {});

  // The sum over the target tokens.
  double total_loss(std::span<const Sequence> sequences, const std::optional<BatchTotals>& totals = {});

  // Of the token after the sequence. Valid until the next call. If the sequence is the last call's and one
  // more token, only that token is computed.
  std::span<const float> next_logits(const Sequence& sequence);

  // Applies the pending update, and takes the pending snapshot, if there is one.
  void finish_updates();

  // Writes the state after the last step, as part of the next call of `step` or `finish_updates`.
  void take_snapshot(std::shared_ptr<checkpoint::ShareWriter> writer) {
    pending_snapshot_ = std::move(writer);
  }
  const checkpoint::Share& share() { return executor_.snapshots().share(); }

  // Before the first step. The checkpoint has all the model's tensors.
  // All ranks then call `spread_restored`, once each has succeeded.
  void restore(checkpoint::Reader& reader);
  void spread_restored(RankGroup& world) { transfer_.spread(executor_.idle_stream(), world); }

  int64_t updates() const { return updates_; }  // the pending one included

  // As StateTransfer::read, after finish_updates.
  void read(const WeightRequest& request, const TakeValues& take);

  // As StateTransfer::scan, after finish_updates.
  void scan(BufferId id, Range elements, const TakeValues& take);

  const Model& model() const { return model_; }
  Executor& executor() { return executor_; }

 private:
  Arguments with_update(Arguments arguments);

  const Model& model_;
  uint64_t seed_;
  double clip_norm_, router_loss_, router_bias_rate_, z_loss_;
  std::unique_ptr<Optimizer> optimizer_;
  std::unique_ptr<Objective> objective_;
  Weighing weighing_;
  Memory memory_;
  Executor executor_;  // after memory_, so that its streams end first
  StateTransfer transfer_;
  std::optional<Update> pending_update_;
  std::shared_ptr<checkpoint::ShareWriter> pending_snapshot_;
  int64_t updates_ = 0;
  std::vector<int32_t> cached_;  // the tokens whose keys and values are in the cache
};

// All ranks. `use` gets a function that reads any part of the master weights, and need not call it. Each rank
// answers the others' requests until all are done, so none ever holds more than a piece.
void collect_weights(Engine& engine, RankGroup& ranks,
                     const std::function<void(const models::ReadParameter&)>& use);

}  // namespace strata::engine
