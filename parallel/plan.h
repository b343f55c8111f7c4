#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "core/dtype.h"
#include "core/recompute.h"
#include "core/tier.h"
#include "core/unit_cost.h"

namespace strata {

using TierBytes = std::array<int64_t, kTierCount>;

enum class Purpose : uint8_t {
  train,     // evaluation included
  evaluate,  // needs no gradients and no optimizer state
  predict,   // likewise
};

// Every choice that programs are compiled from. Nothing in it is `auto`.
struct Plan {
  Purpose purpose = Purpose::train;
  ModelCost model;
  DType dtype = DType::f32;          // of the working weights; master weights are fp32
  int micro_batches = 1;             // in a step
  std::vector<Recompute> recompute;  // for each unit

  int64_t batch_bytes = 0;     // one micro-batch's tokens, targets and boundaries
  int64_t scratch_bytes = 0;   // for the compute stream's kernels
  int64_t transfer_bytes = 0;  // on the host, for loading and exporting weights
  TierBytes budget_bytes = {};

  int unit_count() const { return static_cast<int>(model.units.size()); }
  int group_count() const { return static_cast<int>(model.group_elements.size()); }
};

}  // namespace strata
