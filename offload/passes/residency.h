#pragma once

// What the passes that move buffers between tiers share. A *residency* is a run of uses, close together, of a
// buffer whose home is a tier further out. They all bind one passing copy.

#include <functional>
#include <span>
#include <vector>

#include "parallel/program.h"

namespace strata::offload {

struct Use {
  size_t action = 0;
  size_t binding = 0;
  Range part;
  Access access = Access::read;
  BufferId copy = kNoBuffer;  // of its residency; none for a use of the home itself
};

// For each buffer, in program order. Those that are not `wanted` get none.
std::vector<std::vector<Use>> find_uses(const Program& program,
                                        const std::function<bool(const Buffer&)>& wanted);

// Points a use's binding at the same elements of another buffer.
void rebind(Program& program, const Use& use, BufferId id);

// When a chunk must travel, so that each use finds the newest value.
struct Trips {
  struct Fetch {
    const Use* before;
    const Use* previous;  // of the same chunk, or null
  };
  std::vector<Fetch> fetches;
  std::vector<const Use*> saves;  // each after the last write of its residency
};

// `uses` include all that touch the chunk. Nothing is saved that is overwritten unread, or left unread unless
// `lasts`.
Trips plan_trips(const Buffer& chunk, std::span<const Use> uses, bool lasts);

}  // namespace strata::offload
