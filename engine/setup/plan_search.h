#pragma once

// The plans that a job allows, and whether each fits.

#include <map>
#include <string>
#include <vector>

#include "engine/setup/compiled_plan.h"
#include "engine/setup/memory_budget.h"
#include "offload/store.h"

namespace strata {

// What a plan is made from.
struct PlanInputs {
  const Job& job;  // with its sequence length, precision and threads resolved
  Purpose purpose;
  const Layout& layout;
  const Model& whole_model;
  const Model& own_model;  // this rank's share
  Device& device;
  const StoreOptions& store;
  int64_t held_bytes = 0;  // of this host's memory, by the job's earlier checkpoints
};

struct Choice {
  int64_t micro_batch = 1;
  int wave = 1;
  Order order = Order::one_f_one_b;
  Recompute recompute = Recompute::none;
  TierWishes tiers;  // what is open counts as on NVMe
};

// For one layout. All ranks try the same choices together.
class PlanSearch {
 public:
  // Keeps a reference to `inputs`.
  PlanSearch(const PlanInputs& inputs, Layout layout, Ranks& ranks);

  const Layout& layout() const { return layout_; }

  // Each list has the fastest first.
  const std::vector<int64_t>& micro_batches() const { return micro_batches_; }
  std::vector<int> waves(int64_t micro_batch) const;
  std::vector<Order> orders() const;
  std::vector<Recompute> recomputations() const;

  // One that fills the pipeline, and whose compute is long enough to hide a layer's traffic.
  int64_t good_wave(int64_t micro_batch) const;

  // Without scratch and programs.
  CompiledPlan draft(const Choice& choice) const;

  // The sizes of its arenas. Sets its scratch, but only if all else fits, since asking the device can be
  // slow.
  TierBytes measure(CompiledPlan& candidate, const MemoryBudget& budget) const;

  bool fits(const Choice& choice, const MemoryBudget& budget) const;

 private:
  BatchShape shape_for(int64_t micro_batch) const;
  int64_t hiding_wave(int64_t micro_batch) const;
  std::vector<Recompute> usual_recomputations() const;
  int tie_period(int64_t micro_batch) const;

  const PlanInputs& inputs_;
  const Job& job_;
  Layout layout_;
  int rank_;
  int64_t smallest_device_bytes_ = 0;
  int64_t token_multiple_ = kTokenMultiple;
  std::map<int, Model> models_;  // by tensor degree
  std::vector<int64_t> micro_batches_;
};

}  // namespace strata
