#pragma once

#include <array>
#include <memory>
#include <vector>

#include "core/device.h"
#include "parallel/program.h"

namespace strata {

// One arena for each tier: all the memory that a job's programs ever use.
class Memory {
 public:
  Memory(Device& device, const std::vector<Program>& programs) {
    const TierBytes bytes = arena_bytes(programs);
    for (int tier = 0; tier < kTierCount; ++tier)
      arenas_[tier] = device.allocate(static_cast<Tier>(tier), bytes[tier]);
  }

  // The whole buffer as a vector; empty for kNoBuffer.
  Tensor view(const Program& program, BufferId id, DType dtype) const {
    if (id == kNoBuffer) return {};
    const Buffer& buffer = program.buffers[id];
    std::byte* start = arenas_[static_cast<int>(buffer.tier)]->bytes().data() + buffer.offset;
    return Tensor::vector(start, dtype, buffer.bytes / size_of(dtype));
  }

 private:
  std::array<std::unique_ptr<Arena>, kTierCount> arenas_;
};

}  // namespace strata
