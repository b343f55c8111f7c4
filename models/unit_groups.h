#pragma once

#include <vector>

#include "models/model.h"

namespace strata::models {

// Sorts the parameters of a unit that is being built into groups: by their spec, and trained or frozen.
class UnitGroups {
 public:
  explicit UnitGroups(Model& model) : model_(model) {}

  const Tuning& tuning() const { return model_.tuning; }

  // As ParameterGroup::declare. The pieces are all trained, all frozen or all quantized.
  ParameterView declare(const GroupSpec& spec, std::vector<Piece> stack);

  // Notes that each expert-parallel replica needs so many elements more for that view's group.
  void add_replica_elements(const ParameterView& view, const std::vector<int64_t>& elements);

  // Adds the groups that hold something to the model, and gives their numbers.
  std::vector<int> finish();

 private:
  bool freezes(const Parameter& parameter) const;

  Model& model_;
  std::vector<ParameterGroup> groups_;
};

}  // namespace strata::models
