#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "core/cpu/kernels.h"
#include "core/vitals.h"
#include "engine/optimizers/optimizer.h"
#include "engine/run/dispatcher.h"
#include "engine/run/operands.h"
#include "engine/run/process_groups.h"
#include "engine/run/side_stream.h"
#include "engine/run/snapshots.h"
#include "models/batch_layout.h"
#include "planner/compiled_plan.h"

namespace strata::engine {

// What differs from one run of a program to the next.
struct Arguments {
  std::span<const Sequence> sequences;   // of all ranks: spread over the micro-batches, in order
  int64_t most_tokens = 0;               // in one of those, if other ranks' sequences are left empty
  int64_t cached_tokens = 0;             // in generation: those that come before the one token of `sequences`
  std::span<const float> token_weights;  // in training: as in Weighing
  float imbalance_weight = 0;            // likewise: as in UnitContext
  float z_loss = 0;                      // likewise
  Update update;
  uint64_t rounding_key = 0;                          // of that update, and of compressed gradients
  std::shared_ptr<checkpoint::ShareWriter> snapshot;  // of the state after that update; may be null
};

// What the program reported, of these.
struct Results {
  double loss_sum = 0;

  // These three are valid until the next run.
  std::span<const double> square_norms;  // of each group
  std::span<const double> loads;         // as Model::routers lays them out
  std::span<const float> logits;

  WaitSeconds waits = {};
};

// How the host does its part of the work.
struct HostOptions {
  int threads = 1;                           // for updates
  std::optional<uint64_t> disturbance_seed;  // as in CpuOptions
  Vitals* vitals = nullptr;
};

// Runs programs. It knows what each kind of action does, and nothing of why.
class Executor {
 public:
  // Keeps references to all but the last.
  Executor(Device& device, const Model& model, const Optimizer& optimizer, const planner::CompiledPlan& plan,
           const Memory& memory, const ProcessGroups& process_groups, const HostOptions& host);

  // Returns once the program's results are in. Other work may still be queued.
  Results run(ProgramKind kind, const Arguments& arguments);

  // Waits for all queued work, and lends the compute stream for work outside programs. Synchronize that
  // before the next run.
  Stream& idle_stream();

  Snapshots& snapshots() { return snapshots_; }

  void set_watcher(ActionWatcher* watcher) { dispatcher_.set_watcher(watcher); }  // or null

 private:
  Stream& stream(StreamKind kind) { return dispatcher_.stream(kind); }
  Communicator& process_group_of(const Action& action) const {
    return process_groups_[action.process_group.value()];
  }

  void cut(std::span<const Sequence> sequences, int64_t most);
  void issue(const Operands& operands, const Arguments& arguments, Results& results);
  void update(const Operands& operands, const Arguments& arguments);
  void reach_disk(const Operands& operands);
  void exchange(const Operands& operands);
  CompressedSum::Call compressed_call(const Operands& operands, const Arguments& arguments);
  models::UnitContext bind_unit(const Operands& operands, const Arguments& arguments);

  const Model& model_;
  const Optimizer& optimizer_;
  const planner::CompiledPlan& plan_;
  const Memory& memory_;
  const ProcessGroups& process_groups_;
  Vitals* vitals_;
  RankPlan rank_plan_;
  models::BatchLayout layout_;
  std::vector<models::BatchLayout::Counts> counts_;  // for each micro-batch
  std::vector<int64_t> cache_offsets_;               // for each unit
  std::vector<int64_t> first_tokens_;                // of each of a run's sequences, among all its tokens
  std::vector<Range> sequences_of_;                  // each micro-batch of the run
  int64_t most_tokens_ = 0;                          // as in Batch
  std::vector<models::BoundGroup> bound_groups_;     // of the unit that is being called
  std::vector<std::vector<Range>> decayed_ = optimizer_.decayed_runs(model_);
  std::vector<Tensor> bound_state_;           // of the update
  std::optional<cpu::Kernels> host_kernels_;  // if the host updates
  // For the streams that read or write.
  std::array<std::unique_ptr<offload::Store::Channel>, kStreamCount> channels_;
  std::optional<EventSideStream> side_;  // if the rank overlaps
  Snapshots snapshots_;
  Dispatcher dispatcher_;  // last, since queued work uses the rest
};

}  // namespace strata::engine
