#pragma once

// What the search is asked, and the choices that it answers with. They mirror the keys of a job.

#include <compare>
#include <functional>
#include <optional>
#include <vector>

#include "planner/simulator/scenario.h"

namespace strata::planner {

// What is chosen once for all stages.
struct Settings {
  int zero = 0;
  int shard_group = 0;  // in ranks; 0: a stage's all
  bool sequence = true;
  Order order = Order::one_f_one_b;
  int virtual_stages = 1;
  int wave = 1;  // in round-robin order, 0 leaves it to the engine
  int64_t micro_batch = 1;
  Recompute recompute = Recompute::none;

  // What the job leaves open goes to the fastest tier with room, and not to the device.
  bool offloads = false;

  auto operator<=>(const Settings&) const = default;
};

struct Choice {
  struct Stage {
    int layers = -1;         // -1 only where a job leaves them open
    std::vector<int> slots;  // places among the cluster's
    int tensor = 1;
    std::vector<int64_t> batch_shares;  // for each replica
    std::vector<int64_t> state_shares;  // for each slot
  };

  std::vector<Stage> stages;
  Settings settings;

  // The slots in use, in the cluster's order, which is that of their ranks.
  std::vector<int> slots_by_rank() const;
};

// The keys that the job fixes.
struct Given {
  std::optional<int> data, tensor, pipeline, zero, shard_group, virtual_stages, wave;
  std::optional<bool> sequence;
  std::optional<Order> order;
  std::optional<int64_t> micro_batch;
  std::optional<Recompute> recompute;
  std::vector<Choice::Stage> stages;

  bool has_layout() const { return !stages.empty() || (data && tensor && pipeline); }

  // Whether even layouts and single cards are among the choices.
  bool has_rivals() const { return !has_layout() && order != Order::round_robin; }

  bool allows(const Settings& settings) const;
};

// One rank's share of the model, at one size of micro-batch.
struct SizedModel {
  ModelCost cost;
  std::vector<UnitWork> work;
};

struct Problem {
  Given given;
  bool uses_all_cards = false;  // no card may be left out

  int64_t sequences = 1;  // in a step
  int64_t sequence_length = 1;
  int64_t most_micro_batch = 1;  // beyond which products get no faster
  int layers = 1;
  int kv_heads = 1;
  DType dtype = DType::bf16;
  int optimizer_bytes = 12;  // for each parameter that is trained
  double trained_part = 1;   // of the parameters
  bool may_offload = false;  // the job leaves some tier open, or off the device
  bool must_offload = false;
  bool may_rotate = false;  // the weights may lie on the host

  int64_t run_folder_bytes = 0;         // at its fullest: the checkpoints and the trained model
  bool offloads_to_run_folder = false;  // so both take the same disk

  // The functions may be called from several threads at once.

  std::function<const SizedModel&(int tensor, bool sequence, int64_t micro_batch)> model;

  // The plan that the engine makes of these keys. Throws its InputError if it refuses them.
  std::function<Scenario(const Choice&)> scenario;

  // What a job of so many ranks may take: of a card, and of the host and the disk of its node.
  std::function<TierBytes(const Slot& slot, int ranks)> budget;
};

}  // namespace strata::planner
