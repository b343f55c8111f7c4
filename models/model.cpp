#include "models/model.h"

#include <numeric>
#include <set>
#include <span>

#include "models/layers/rope.h"

namespace strata::models {

int Model::add_group(ParameterGroup group) {
  groups.push_back(std::move(group));
  return static_cast<int>(groups.size()) - 1;
}

int64_t Model::most_tensor_ranks() const {
  int64_t most = 0;
  for (const auto& [name, count] : evenly_split) most = std::gcd(most, count);
  return most;
}

int64_t Model::add_rope(const RopeSpec& rope) {
  if (!rope.long_frequencies.empty()) longest_short_document = rope.context;
  int64_t offset = 0;
  for (const RopeSpec& known : ropes) {
    if (known == rope) return offset;
    offset += floats_per_position(known);
  }
  ropes.push_back(rope);
  return offset;
}

std::vector<Parameter> Model::parameters() const {
  std::vector<Parameter> result;
  std::set<std::string_view> seen;  // a parameter's pieces may lie anywhere, in any number of groups
  for (const ParameterGroup& group : groups) {
    for (const auto& member : group.members()) {
      const Parameter& parameter = member.piece.parameter;
      if (seen.insert(parameter.name).second) result.push_back(parameter);
    }
  }
  return result;
}

std::vector<Parameter> Model::base_parameters() const {
  std::vector<Parameter> result = parameters();
  std::erase_if(result, [](const Parameter& parameter) { return parameter.is_adapter; });
  return result;
}

std::vector<Parameter> Model::trained_parameters() const {
  std::vector<Parameter> result = parameters();
  std::erase_if(result, [](const Parameter& parameter) { return parameter.frozen; });
  return result;
}

int64_t Model::parameter_count() const {
  return count_elements(base_parameters());
}

int64_t Model::export_bytes(DType dtype, bool merges) const {
  const int64_t whole = parameter_count() * size_of(dtype);
  if (!tuning.lora) return whole;
  return count_elements(trained_parameters()) * size_of(DType::f32) + (merges ? whole : 0);
}

ModelCost Model::cost(const BatchShape& shape) const {
  ModelCost cost = {.vocabulary_size = vocabulary_size, .width = width};
  for (const auto& unit : units) cost.units.push_back(unit->cost(shape));
  for (const ParameterGroup& group : groups) cost.groups.push_back({group.elements(), group.spec()});
  // The embedding only looks its matrices up.
  for (UnitCost& unit : std::span(cost.units).subspan(1)) {
    for (const int group : unit.groups) {
      for (const ParameterGroup::Member& member : groups[group].members()) {
        if (member.view.frozen() && member.view.decayed && !member.piece.parameter.is_looked_up)
          unit.frozen_flops_per_token += 2.0 * static_cast<double>(member.view.rows * member.view.columns);
      }
    }
  }
  if (const int table = cost.units.front().groups[0]; table == cost.units.back().groups[0]) {
    const bool trains_rows = tuning.lora && !tuning.lora->tokens.empty();
    cost.tied_group = trains_rows ? cost.units.front().groups.back() : table;
    if (trains_rows) cost.tied_tokens = tuning.lora->tokens.begin()->second;
  }
  for (const RopeSpec& rope : ropes)
    cost.constant_bytes += shape.sequence_length * floats_per_position(rope) * size_of(DType::f32);
  cost.logit_bytes = vocabulary_size * size_of(DType::f32);
  return cost;
}

std::vector<float> Model::constants(int64_t sequence_length) const {
  std::vector<float> all;
  for (const RopeSpec& rope : ropes)
    std::ranges::copy(rope_table(rope, sequence_length), std::back_inserter(all));
  return all;
}

}  // namespace strata::models
