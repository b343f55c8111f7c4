#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/json.h"
#include "models/layers/rope.h"
#include "models/unit.h"

namespace strata {

// An architecture, without weights, as one rank of a tensor-parallel group computes it.
struct Model {
  std::string family;
  std::string class_name;  // in transformers
  Json config;
  FileNaming naming;
  TensorShare share;

  int64_t width = 0;
  int64_t layers = 0;
  int64_t vocabulary_size = 0;
  int64_t max_positions = 0;  // a hard limit unless there is `rope`
  std::optional<Rope> rope;
  std::vector<ops::AttentionShape> attention_shapes;  // of this rank's heads; one for each window size

  std::vector<ParameterGroup> groups;
  std::vector<std::unique_ptr<Unit>> units;

  // Gives the new group's number.
  int add_group(GroupKind kind = GroupKind::matrices);

  // Whole, whatever the share.
  std::vector<Parameter> parameters() const;
  int64_t parameter_count() const;
  ModelCost cost(const BatchShape& shape) const;

  // What units find in UnitContext::constants.
  std::vector<float> constants(int64_t sequence_length) const;
};

}  // namespace strata
