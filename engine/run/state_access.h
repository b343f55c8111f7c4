#pragma once

#include <array>
#include <vector>

#include "engine/run/memory.h"

namespace strata::engine {

// Reaches any part of a persistent buffer, whatever its tier, while no program runs. Chunks on NVMe pass
// through a cache of two. Each call needs an idle stream, and leaves it idle.
class StateAccess {
 public:
  // Keeps references to both.
  StateAccess(const Program& program, const Memory& memory);

  // Sets every group's state to zero.
  void clear(Stream& stream);

  // The bytes lie in the host's arena, and are the elements `part` in the buffer's dtype.
  void write(Stream& stream, BufferId id, Range part, const std::byte* from);
  void read(Stream& stream, BufferId id, Range part, std::byte* into);

  // After the last of the calls above, and before a program runs.
  void finish();

 private:
  struct Cached {
    BufferId chunk = kNoBuffer;
    std::byte* slot = nullptr;
    bool is_changed = false;
  };

  template <typename Copy>
  void for_each_run(BufferId id, Range part, bool writes, const Copy& copy);
  std::byte* fetch(BufferId chunk, bool writes);
  void evict(Cached& entry);

  const Program& program_;
  const Memory& memory_;
  std::unique_ptr<offload::Store::Channel> channel_;
  std::array<Cached, 2> cache_;  // the most recently used first
  std::vector<bool> is_blank_;   // by buffer: a chunk of zeros that has not been written out yet
};

}  // namespace strata::engine
