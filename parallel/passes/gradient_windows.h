#pragma once

#include <utility>
#include <vector>

#include "parallel/passes/insertions.h"

namespace strata::inline parallel {

// The actions that add to one whole slab of gradients. Idle ones count.
using Window = std::vector<size_t>;

// On the stream of `call`.
inline Action local_action(ActionKind kind, const Action& call, int group, BufferId target, Access access,
                           std::optional<Range> part = {}) {
  Action action = {.kind = kind, .stream = call.stream, .group = group};
  bind(action, Role::target, target, access, part);
  return action;
}

// The first use overwrites the slab, which saves filling it with zeros. Only one that never leaves the device
// keeps the zeros in its gaps.
inline void fill(Program& program, Insertions& insertions, int group, const Window& window, BufferId slab) {
  bool first = true;
  for (const size_t index : window) {
    if (program.actions[index].is_idle()) continue;
    if (first && (!program.buffers[slab].persistent || program.buffers[slab].is_chunked()))
      insertions.before(
          index, local_action(ActionKind::clear_gaps, program.actions[index], group, slab, Access::write));
    bind(program.actions[index], Role::gradient, slab,
         std::exchange(first, false) ? Access::write : Access::update);
  }
  if (first)
    insertions.after(window.back(), local_action(ActionKind::clear, program.actions[window.back()], group,
                                                 slab, Access::write));
}

}  // namespace strata::inline parallel
