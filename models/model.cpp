#include "models/model.h"

namespace strata {

int Model::add_group(GroupKind kind) {
  groups.emplace_back(kind);
  return static_cast<int>(groups.size()) - 1;
}

std::vector<Parameter> Model::parameters() const {
  std::vector<Parameter> result;
  for (const ParameterGroup& group : groups) {
    for (const auto& member : group.members()) {
      const Parameter& parameter = member.piece.parameter;
      if (result.empty() || result.back().name != parameter.name) result.push_back(parameter);
    }
  }
  return result;
}

int64_t Model::parameter_count() const {
  int64_t count = 0;
  for (const Parameter& parameter : parameters()) count += parameter.elements();
  return count;
}

ModelCost Model::cost(const BatchShape& shape) const {
  ModelCost cost = {.vocabulary_size = vocabulary_size, .width = width};
  for (const auto& unit : units) cost.units.push_back(unit->cost(shape));
  for (const ParameterGroup& group : groups) cost.groups.push_back({group.elements(), group.kind()});
  if (const int tokens = cost.units.front().groups[0]; tokens == cost.units.back().groups[0])
    cost.tied_group = tokens;
  cost.constant_bytes = rope ? shape.sequence_length * rope->head_size() * size_of(DType::f32) : 0;
  cost.logit_bytes = vocabulary_size * size_of(DType::f32);
  return cost;
}

std::vector<float> Model::constants(int64_t sequence_length) const {
  return rope ? rope->table(sequence_length) : std::vector<float>();
}

}  // namespace strata
