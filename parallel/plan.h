#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "core/dtype.h"
#include "core/optimizer_state.h"
#include "core/recompute.h"
#include "core/tier.h"
#include "core/transport.h"
#include "core/unit_cost.h"
#include "parallel/layout.h"
#include "parallel/offload.h"

namespace strata::inline parallel {

using TierBytes = std::array<int64_t, kTierCount>;

enum class Purpose : uint8_t {
  train,     // evaluation included
  evaluate,  // needs no gradients and no optimizer state
  predict,   // likewise
};

// What a unit holds of a micro-batch from its forward pass to its backward pass.
inline int64_t saved_bytes(const UnitCost& unit, Recompute recompute) {
  return unit.output_bytes + (recompute == Recompute::full ? 0 : unit.kept_bytes) +
         (recompute == Recompute::none ? unit.cheap_bytes : 0);
}

// Every choice that programs are compiled from. Nothing in it is `auto`.
struct Plan {
  Purpose purpose = Purpose::train;
  Layout layout;
  std::vector<ModelCost> models;  // for each stage: the whole model, at the stage's tensor degree
  DType dtype = DType::f32;       // of activations, and of working weights that declare no format
  OptimizerState optimizer;
  int micro_batches = 1;             // in a step, over all replicas
  std::vector<Recompute> recompute;  // for each unit
  int64_t batch_bytes = 0;           // one micro-batch's tokens, targets and boundaries
  int64_t transfer_bytes = 0;        // on the host, for loading and exporting weights
  bool takes_snapshots = false;

  // As on GPUs, collectives leave the device free to compute, and start in the order of their issue.
  bool overlaps = false;

  // A tied embedding adds to its gradient only after this many turns, when the head has added all of them. So
  // the order of that sum is the same in 1F1B order and in waves of any size that divides this.
  int tie_period = 1;

  // Replicas on different nodes send each other gradients in this format. Unless it is fp32, `nodes` has each
  // rank's. In a job on one machine, each rank counts as a node.
  Transport transport = Transport::fp32;
  std::vector<int> nodes;

  // Ranks agree on all of the above, and may differ in these.
  int64_t scratch_bytes = 0;  // for the kernels of the compute stream and the side stream
  TierBytes budget_bytes = {};
  Offload offload;

  DType dtype_of(int group) const {
    return models.front().groups[group].spec.format.value_or(Format{dtype}).element;
  }
  int unit_count() const { return static_cast<int>(models.front().units.size()); }
  int group_count() const { return static_cast<int>(models.front().groups.size()); }
};

}  // namespace strata::inline parallel
