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

  // Some of Buffer::elements, as a vector.
  Tensor view(const Buffer& buffer, Range part) const {
    std::byte* start = arenas_[static_cast<int>(buffer.tier)]->bytes().data() + buffer.offset;
    return Tensor::vector(start + (part.first - buffer.origin) * size_of(buffer.dtype), buffer.dtype,
                          part.count);
  }

  // All of them; empty for kNoBuffer.
  Tensor view(const Program& program, BufferId id) const {
    return id == kNoBuffer ? Tensor() : view(program.buffers[id], program.buffers[id].elements());
  }

 private:
  std::array<std::unique_ptr<Arena>, kTierCount> arenas_;
};

}  // namespace strata
