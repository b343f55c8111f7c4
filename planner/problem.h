#pragma once

// A job on a cluster: what is open, and the plan that each choice makes.

#include <map>
#include <memory>
#include <mutex>
#include <tuple>

#include "job/job.h"
#include "models/model.h"
#include "planner/choice.h"
#include "planner/compiled_plan.h"
#include "planner/memory/limits.h"
#include "planner/simulator/scenario.h"

namespace strata::planner {

struct Request {
  const Job& job;  // with its sequence length and its batch settled
  const Model& model;
  OptimizerState optimizer;
  Purpose purpose = Purpose::train;
  // The cluster is the job's running ranks, so all must be used, and its disk is what is free.
  bool is_started = false;
};

// Each rank holds so many checkpoints in host memory, with checkpoint.memory_every.
constexpr int kHeldCheckpoints = 2;

// How a stage's ranks divide each layer.
struct Split {
  int tensor = 1;
  bool sequence = true;
  int expert = 1;
  std::vector<int64_t> expert_ratios;  // as in ExpertShare
  int expert_index = 0;

  // Replicas with even shares have the same shapes, and the first stands for all.
  static Split of(const Stage& stage, const Layout& layout, int replica = 0) {
    const auto ratios = stage.expert_shares.begin();
    return {stage.tensor,
            layout.splits_sequence,
            stage.expert,
            {ratios, ratios + (stage.expert_shares.empty() ? 0 : stage.expert)},
            stage.expert_shares.empty() ? 0 : replica % stage.expert};
  }

  auto operator<=>(const Split&) const = default;
};

// One rank's share of the model, at one size of micro-batch.
struct SizedModel {
  ModelCost cost;

  // Blocks may differ. The search's first estimates take the mean of their bytes, and of their groups'
  // GroupCost::size_in the working dtype. Dense blocks ahead of the first with experts are far smaller than
  // those, and count apart.
  UnitCost mean_block;  // with the most pieces of any
  int leading_blocks = 0;
  double leading_elements = 0, block_elements = 0, expert_elements = 0;
};

// Its methods may be called from several threads at once.
class Problem {
 public:
  // Keeps references to the model and the cluster. Keys that do not suit those are an InputError.
  Problem(const Request& request, const Cluster& cluster);

  // For a job that differs in some keys.
  Problem with(const Job& other) const { return {{other, model, optimizer, purpose, is_started}, cluster}; }

  // Whether the layout, or the way that the batch goes through it, is left to the planner.
  bool leaves_layout() const;
  // Whether the job gives its layout, micro-batch, tiers and recomputation. Degrees that take all cards are a
  // layout.
  bool is_settled() const;
  // Whether a step is too short to be worth a profile and a search.
  bool is_small() const;
  // Whether tensor-parallel ranks compute during their collectives. A CPU's cores do the sending themselves.
  bool overlaps() const { return !on_cpus && cluster.software.overlap; }
  double flops_per_step() const;  // forward and backward, without recomputation

  const ModelCost& whole_cost() const { return sized({}, 1).cost; }
  const SizedModel& sized(const Split& split, int64_t micro_batch) const;
  const ModelWork& work(const Split& split, int64_t micro_batch) const;  // if all have that size
  const Model& share_of(const Split& split) const;                       // that of a replica's first rank

  std::vector<Worker> workers_of(const Choice& choice) const;  // for each rank

  // The job with the keys that run this choice.
  Job job_for(const Choice& choice) const;
  offload::TierWishes tiers_for(const Settings& settings) const;
  int tie_period(int64_t micro_batch) const;
  // The waves to try, best first.
  std::vector<int> waves(Choice choice) const;

  // What all ranks agree on, without programs. Throws an InputError if the choice cannot run.
  CompiledPlan draft(const Choice& choice) const;
  Scenario scenario(const Choice& choice) const;

  std::vector<Communicators> communicators(const Choice& choice) const;  // for each rank
  MemoryLimits limits(const Choice& choice) const;                       // from the cluster's sizes
  int64_t held_bytes(const RankPlan& rank_plan) const;                   // of its checkpoints in host memory
  // What a rank takes of the host beside its programs and arenas.
  int64_t other_host_bytes(const RankPlan& rank_plan) const {
    return kProcessBytes + quantizing_bytes + held_bytes(rank_plan);
  }
  // A GPU's is an estimate.
  int64_t scratch_bytes(const Worker& worker, const CompiledPlan& draft, const Stage& stage) const;
  double host_update_share(const Worker& worker) const;

  const Job job;
  const Model& model;
  const OptimizerState optimizer;
  const Purpose purpose;
  const bool is_started;
  const Cluster& cluster;
  const std::vector<Worker> workers;

  const bool on_cpus;  // a cluster has those or GPUs, never both
  const bool uses_all_cards;
  const int64_t sequences;  // in a step
  const int64_t sequence_length;
  const int64_t good_tokens;  // in a micro-batch; with more, products get no faster
  const int64_t most_micro_batch;
  const int layers, most_tensor_ranks;
  const int fewest_experts;  // of a layer that has any, or 0
  const DType dtype;
  const bool fp8_products;  // in training steps; evaluations are in `dtype`

  Given given;
  double trained_part = 1;  // of the parameters, apart from the experts
  double trained_part_of_experts = 1;
  bool may_offload = false;      // the job lets some tier leave the device
  bool must_offload = false;     // it puts one off the device
  int64_t run_folder_bytes = 0;  // at its fullest: the checkpoints and the trained model
  int64_t quantizing_bytes = 0;  // the model's

 private:
  using ShapeKey = std::tuple<Split, int64_t, int64_t, int64_t>;

  static ShapeKey key_of(const Split& split, const models::BatchShape& shape) {
    return {split, shape.tokens, shape.token_multiple, shape.logit_tokens};
  }
  Given read_given() const;
  models::BatchShape shape_for(int64_t micro_batch, int64_t token_multiple,
                               std::span<const Worker> cards) const;
  const SizedModel& sized(const Split& split, const models::BatchShape& shape) const;
  const ModelWork& work(const Split& split, const models::BatchShape& shape,
                        const MicroBatchSize& size) const;
  Device& cpu_with(int threads) const;

  mutable std::recursive_mutex mutex_;  // guards what follows
  mutable std::map<int, std::unique_ptr<Device>> cpus_;
  mutable std::map<Split, Model> shares_;
  mutable std::map<ShapeKey, SizedModel> sized_;
  mutable std::map<std::pair<ShapeKey, MicroBatchSize>, ModelWork> work_;
  // Those of sized_ that have the shape that all cards allow.
  mutable std::map<std::pair<Split, int64_t>, const SizedModel*> usual_;
  mutable std::map<std::pair<ShapeKey, int>, int64_t> scratch_;
};

// The cluster, with the job's memory.device and memory.host on every rank.
Cluster with_budgets(Cluster cluster, const Job::Memory& budgets);

}  // namespace strata::planner
