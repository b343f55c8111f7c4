#include "models/model.h"

#include <bit>
#include <cmath>
#include <numeric>
#include <span>
#include <unordered_set>

#include "models/layers/rope.h"

namespace strata::models {
namespace {

std::vector<Parameter> parameters_if(const std::vector<ParameterGroup>& groups,
                                     bool (*wanted)(const Parameter&)) {
  std::vector<Parameter> result;
  std::unordered_set<std::string_view>
      seen;  // a parameter's pieces may lie anywhere, in any number of groups
  for (const ParameterGroup& group : groups) {
    for (const auto& member : group.members()) {
      const Parameter& parameter = member.piece.parameter;
      if (wanted(parameter) && seen.insert(parameter.name).second) result.push_back(parameter);
    }
  }
  return result;
}

int64_t rope_bytes(const std::vector<RopeSpec>& ropes, int64_t sequence_length) {
  int64_t floats = 0;
  for (const RopeSpec& rope : ropes) floats += sequence_length * floats_per_position(rope);
  return floats * size_of(DType::f32);
}

}  // namespace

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
  return parameters_if(groups, [](const Parameter& each) { return !each.is_statistic; });
}

std::vector<Parameter> Model::base_parameters() const {
  return parameters_if(groups, [](const Parameter& each) { return !each.is_statistic && !each.is_adapter; });
}

std::vector<Parameter> Model::trained_parameters() const {
  return parameters_if(groups, [](const Parameter& each) { return !each.is_statistic && !each.frozen; });
}

std::vector<Parameter> Model::saved_parameters() const {
  return parameters_if(groups, [](const Parameter& each) { return !each.frozen; });
}

int64_t Model::active_parameter_count() const {
  double count = 0;
  for (const Parameter& parameter : base_parameters())
    count += (parameter.follows_loads ? 1 : parameter.usage) * static_cast<double>(parameter.elements());
  return std::llround(count);
}

int64_t Model::parameter_count() const {
  return count_elements(base_parameters());
}

int64_t Model::largest_quantized() const {
  int64_t most = 0;
  for (const ParameterGroup& group : groups) most = std::max(most, group.largest_quantized());
  return most;
}

// A whole matrix, and either a rank's record of it or its scales in fp32.
int64_t Model::quantizing_bytes() const {
  int64_t most = 0;
  for (const ParameterGroup& group : groups) {
    if (!group.spec().is_quantized()) continue;
    for (const ParameterGroup::Member& member : group.members())
      most = std::max(most, Piece::whole(member.piece.parameter).records().front().bytes());
  }
  return 2 * most;
}

int64_t Model::export_bytes(DType dtype, bool merges) const {
  const int64_t whole = parameter_count() * size_of(dtype);
  if (!tuning.lora) return whole;
  return count_elements(trained_parameters()) * size_of(DType::f32) + (merges ? whole : 0);
}

ModelCost Model::cost(const BatchShape& shape) const {
  ModelCost cost = {.vocabulary_size = vocabulary_size, .width = width};
  for (const auto& unit : units) cost.units.push_back(unit->cost(shape));
  for (const ParameterGroup& group : groups) cost.groups.push_back(group.cost());
  // The embedding only looks its matrices up, and a block counts its own experts.
  for (UnitCost& unit : std::span(cost.units).subspan(1)) {
    for (const int group : unit.groups) {
      for (const ParameterGroup::Member& member : groups[group].members()) {
        if (member.view.frozen() && member.view.decayed && !member.piece.parameter.is_looked_up &&
            !member.view.spec.holds_experts())
          unit.frozen_flops_per_token += 2.0 * static_cast<double>(member.view.rows * member.view.columns);
      }
    }
  }
  if (const int table = cost.units.front().groups[0]; table == cost.units.back().groups[0]) {
    const bool trains_rows = tuning.lora && !tuning.lora->tokens.empty();
    cost.tied_group = trains_rows ? cost.units.front().groups.back() : table;
    if (trains_rows) cost.tied_tokens = tuning.lora->tokens.begin()->second;
  }
  cost.constant_bytes =
      rope_bytes(ropes, shape.sequence_length) + std::ssize(expert_places) * size_of(DType::i32);
  cost.load_count = routers.empty() ? 0 : routers.back().end();
  cost.logit_bytes = vocabulary_size * size_of(DType::f32);
  return cost;
}

std::vector<float> Model::constants(int64_t sequence_length) const {
  std::vector<float> all;
  for (const RopeSpec& rope : ropes)
    std::ranges::copy(rope_table(rope, sequence_length), std::back_inserter(all));
  for (const int32_t place : expert_places) all.push_back(std::bit_cast<float>(place));
  return all;
}

ConstTensor Model::expert_places_in(const std::byte* constants, int64_t sequence_length) const {
  return ConstTensor::vector(constants + rope_bytes(ropes, sequence_length), DType::i32,
                             std::ssize(expert_places));
}

}  // namespace strata::models
