#include "models/unit_groups.h"

namespace strata {

ParameterView UnitGroups::declare(GroupKind kind, std::vector<Piece> stack) {
  const Parameter& first = stack.front().parameter;
  const bool frozen = !first.is_adapter && tuning().freezes(first.name);
  return groups_.at((kind == GroupKind::norms ? 2 : 0) + (frozen ? 1 : 0)).declare(std::move(stack));
}

std::vector<int> UnitGroups::finish() {
  std::vector<int> numbers;
  for (ParameterGroup& group : groups_) {
    if (!group.members().empty()) numbers.push_back(model_.add_group(std::move(group)));
  }
  return numbers;
}

}  // namespace strata
