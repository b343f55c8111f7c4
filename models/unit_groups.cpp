#include "models/unit_groups.h"

#include <algorithm>

namespace strata::models {

ParameterView UnitGroups::declare(const GroupSpec& spec, std::vector<Piece> stack) {
  const Parameter& first = stack.front().parameter;
  const GroupSpec own = spec.frozen_if(!first.is_adapter && tuning().freezes(first.name));
  const auto found = std::ranges::find(groups_, own, &ParameterGroup::spec);
  return (found != groups_.end() ? *found : groups_.emplace_back(own)).declare(std::move(stack));
}

// A group's number seeds its stochastic rounding, so the order must not change.
std::vector<int> UnitGroups::finish() {
  std::ranges::stable_sort(groups_, {}, [](const ParameterGroup& group) {
    return std::pair(group.spec().stays_whole(), group.frozen());
  });
  std::vector<int> numbers;
  numbers.reserve(groups_.size());
  for (ParameterGroup& group : groups_) numbers.push_back(model_.add_group(std::move(group)));
  return numbers;
}

}  // namespace strata::models
