#include "models/unit_groups.h"

#include <algorithm>

namespace strata::models {

// A statistic is taken in the backward pass, which does not go on for its sake.
bool UnitGroups::freezes(const Parameter& parameter) const {
  if (!parameter.is_statistic) return !parameter.is_adapter && tuning().freezes(parameter.name);
  return std::ranges::all_of(model_.groups, &ParameterGroup::frozen) &&
         std::ranges::all_of(groups_, &ParameterGroup::frozen);
}

ParameterView UnitGroups::declare(const GroupSpec& spec, std::vector<Piece> stack) {
  const Parameter& first = stack.front().parameter;
  const GroupSpec own = first.quantization ? spec.quantized() : spec.frozen_if(freezes(first));
  const auto found = std::ranges::find(groups_, own, &ParameterGroup::spec);
  ParameterGroup& group = found != groups_.end() ? *found : groups_.emplace_back(own);
  return own.is_quantized() ? group.declare_quantized(stack) : group.declare(std::move(stack));
}

void UnitGroups::add_replica_elements(const ParameterView& view, const std::vector<int64_t>& elements) {
  std::vector<int64_t>& all = std::ranges::find(groups_, view.spec, &ParameterGroup::spec)->replica_elements;
  all.resize(elements.size());
  for (size_t replica = 0; replica < all.size(); ++replica)
    all[replica] += round_up(elements[replica], ParameterGroup::kAlignmentElements);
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
