#include "offload/passes/residency.h"

namespace strata::offload {

std::vector<std::vector<Use>> find_uses(const Program& program,
                                        const std::function<bool(const Buffer&)>& wanted) {
  std::vector<std::vector<Use>> uses(program.buffers.size());
  for (size_t index = 0; index < program.actions.size(); ++index) {
    const std::vector<Binding>& bindings = program.actions[index].bindings;
    for (size_t number = 0; number < bindings.size(); ++number) {
      const Binding& binding = bindings[number];
      if (wanted(program.buffers[binding.buffer]))
        uses[binding.buffer].push_back({index, number, program.part_of(binding), binding.access});
    }
  }
  return uses;
}

void rebind(Program& program, const Use& use, BufferId id) {
  Binding& binding = program.actions[use.action].bindings[use.binding];
  binding.buffer = id;
  if (use.part != program.buffers[id].elements()) binding.part = use.part;
}

Trips plan_trips(const Buffer& chunk, std::span<const Use> uses, bool lasts) {
  Trips trips;
  bool has_value = chunk.persistent;
  BufferId holder = kNoBuffer;   // the copy that has the newest value
  const Use* unsaved = nullptr;  // its last write, if the home lacks that
  const Use* previous = nullptr;
  for (const Use& use : uses) {
    const Range touched = overlap(use.part, chunk.elements());
    if (touched.empty()) continue;
    const bool writes = use.access != Access::read, at_home = use.copy == kNoBuffer;
    if (at_home || use.copy != holder) {
      const bool needs_value = has_value && (use.access != Access::write || touched != chunk.elements());
      if (unsaved != nullptr && needs_value) trips.saves.push_back(unsaved);
      if (!at_home && needs_value) trips.fetches.push_back({&use, previous});
      if (!at_home || writes) holder = use.copy;
      unsaved = nullptr;
    }
    if (writes && !at_home) unsaved = &use;
    previous = &use;
    has_value = has_value || writes;
  }
  if (unsaved != nullptr && lasts) trips.saves.push_back(unsaved);
  return trips;
}

}  // namespace strata::offload
