#pragma once

// The tiers that one rank keeps things in, and how they travel. None of it changes a bit of the result,
// except gradient_dtype.

#include <array>
#include <cstdint>
#include <vector>

#include "core/dtype.h"
#include "core/tier.h"

namespace strata::inline parallel {

// Rotating slots that chunks pass through. More slots let transfers run further ahead of compute, and behind
// it.
enum class Pool : uint8_t {
  state,  // on the host, as are the next two: weights and gradients
  optimizer,
  activations,
  device_update,  // on the device: the operands of updates
};
constexpr int kPoolCount = 4;

constexpr Tier tier_of(Pool pool) {
  return pool == Pool::device_update ? Tier::device : Tier::host;
}

struct Offload {
  // Where a group's state is while no action needs it. Master weights that are the working weights count as
  // those.
  struct Homes {
    Tier weights = Tier::device;
    Tier gradient = Tier::device;
    Tier optimizer = Tier::device;

    bool operator==(const Homes&) const = default;
  };

  std::vector<Homes> groups;      // may be empty, for the device
  std::vector<Tier> activations;  // for each unit, from forward to backward; likewise

  double host_update_share = 1;       // the host's part of updating the offloaded optimizer state
  DType gradient_dtype = DType::f32;  // off the device
  int64_t chunk_elements = 1 << 21;   // the most that move at once; a multiple of 1024
  std::array<int, kPoolCount> slots = {};

  // Whether a layer's experts stay on the device for a whole visit. If not, they pass through in pieces for
  // each call, which takes less memory and more traffic.
  bool holds_experts = false;

  // Whether those that stay for a wave come during the wave before, and leave during the next. That takes
  // room for those layers too.
  bool prefetches_experts = false;

  Homes homes_of(int group) const { return groups.empty() ? Homes() : groups[group]; }
  Tier activations_of(int unit) const { return activations.empty() ? Tier::device : activations[unit]; }
  int slots_of(Pool pool) const { return slots[static_cast<int>(pool)]; }
  int64_t slot_bytes() const { return chunk_elements * size_of(DType::f32); }
};

}  // namespace strata::inline parallel
