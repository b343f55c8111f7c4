#pragma once

#include "engine/run/memory.h"

namespace strata::engine {

// Finds an action's memory by role. A role that the action does not bind gives an empty view.
class Operands {
 public:
  Operands(const Memory& memory, const Program& program, const Action& action)
      : memory_(memory), program_(program), action_(action) {}

  const Program& program() const { return program_; }
  const Action& action() const { return action_; }
  const Buffer& buffer_of(const Binding& binding) const { return program_.buffers[binding.buffer]; }

  Tensor get(const Binding& binding) const {
    return memory_.view(buffer_of(binding), program_.part_of(binding));
  }
  Tensor get(Role role) const { return view(action_.find(role)); }
  Tensor get(Role role, int group) const { return view(program_.find(action_, role, group)); }

  Range part_of(Role role) const { return program_.part_of(*action_.find(role)); }

  bool accumulates(Role role) const { return updates(action_.find(role)); }
  bool accumulates(Role role, int group) const { return updates(program_.find(action_, role, group)); }

 private:
  Tensor view(const Binding* binding) const { return binding == nullptr ? Tensor() : get(*binding); }
  static bool updates(const Binding* binding) {
    return binding != nullptr && binding->access == Access::update;
  }

  const Memory& memory_;
  const Program& program_;
  const Action& action_;
};

}  // namespace strata::engine
