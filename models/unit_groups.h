#pragma once

#include <array>
#include <vector>

#include "models/model.h"

namespace strata {

// Sorts the parameters of a unit that is being built into groups: by kind, and trained or frozen.
class UnitGroups {
 public:
  explicit UnitGroups(Model& model) : model_(model) {}

  const Tuning& tuning() const { return model_.tuning; }

  // As ParameterGroup::declare. The pieces are all trained, or all frozen.
  ParameterView declare(GroupKind kind, std::vector<Piece> stack);

  // Adds the groups that hold something to the model, and gives their numbers.
  std::vector<int> finish();

 private:
  Model& model_;
  std::array<ParameterGroup, kMostUnitGroups> groups_ = {
      ParameterGroup(GroupKind::matrices, false), ParameterGroup(GroupKind::matrices, true),
      ParameterGroup(GroupKind::norms, false), ParameterGroup(GroupKind::norms, true)};
};

}  // namespace strata
