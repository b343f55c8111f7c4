#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/json.h"
#include "models/config_use.h"
#include "models/expert_share.h"
#include "models/tuning.h"
#include "models/unit.h"
#include "strata/family.h"

namespace strata::models {

// A layer's router, and where its ops::Route::totals lie among the loads.
struct RouterLoads {
  int64_t layer = 0;
  int64_t experts = 0;
  int64_t first = 0;

  int64_t end() const { return first + experts + 1; }
};

// An architecture, without weights, as one rank computes it.
struct Model {
  std::string family;
  std::shared_ptr<const Architecture> architecture;
  std::optional<RopeSpec> config_rope;  // for the layers that have none of their own
  Json config;
  ConfigUse config_use;
  FileNaming naming;
  TensorShare share;
  ExpertShare expert_share;
  Tuning tuning;

  int64_t width = 0;
  int64_t layers = 0;
  int64_t vocabulary_size = 0;
  int64_t max_positions = 0;
  int64_t resumed_length = 0;   // of a run that version 0.1 let begin beyond those, and that may go on
  std::vector<RopeSpec> ropes;  // each different one
  std::vector<ops::AttentionShape> attention_shapes;  // of this rank's heads; each different one

  // With LongRoPE, a longer document's positions count from the sequence length, in the second half of RoPE's
  // tables.
  int64_t longest_short_document = INT64_MAX;

  // What tensor-parallel ranks must have equal parts of, by its name, such as "key/value heads".
  std::set<std::pair<std::string, int64_t>> evenly_split;

  // An estimate for a GPU that is not at hand: the most that a backward kernel takes for each token.
  int64_t scratch_bytes_per_token = 0;

  std::vector<RouterLoads> routers;    // of the layers that have experts
  std::vector<int32_t> expert_places;  // their ops::SortRoutes::places, one after another

  std::vector<ParameterGroup> groups;
  std::vector<std::unique_ptr<Unit>> units;

  // Gives the new group's number.
  int add_group(ParameterGroup group);

  // The tensor-parallel degree must divide this.
  int64_t most_tensor_ranks() const;

  // Gives where its table starts among the constants, in floats for each position.
  int64_t add_rope(const RopeSpec& rope);

  // Whole tensors, but of the experts only those that the rank has. The first has the adapters too.
  std::vector<Parameter> parameters() const;
  std::vector<Parameter> base_parameters() const;
  std::vector<Parameter> trained_parameters() const;
  std::vector<Parameter> saved_parameters() const;  // those that are trained, and the statistics
  int64_t active_parameter_count() const;           // of the base, without the experts that a token passes by
  int64_t parameter_count() const;                  // of the base
  int64_t largest_quantized() const;  // the elements of the largest product's weight, of those that are so
  int64_t quantizing_bytes() const;   // of the host's memory, while those are read
  int64_t export_bytes(DType dtype, bool merges) const;  // an adapter, and the whole model if it `merges`
  ModelCost cost(const BatchShape& shape) const;

  // What units find in UnitContext::constants. It ends with the bits of expert_places.
  std::vector<float> constants(int64_t sequence_length) const;
  ConstTensor expert_places_in(const std::byte* constants, int64_t sequence_length) const;
};

}  // namespace strata::models

namespace strata {
using models::Model;
}
