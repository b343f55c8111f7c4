#pragma once

// The ways in which a config.json describes RoPE.

#include <cstdint>
#include <string_view>

#include "models/config_reader.h"
#include "strata/family.h"

namespace strata::models {

constexpr int64_t kMaxPositions = int64_t{1} << 40;

// What a family's layers make of those keys.
struct RopeRules {
  int64_t head_size = 0;
  int64_t max_positions = 0;
  double usual_base = 10000;
  bool may_be_partial = false;  // only the first partial_rotary_factor of each head turns
  bool is_long = false;         // every scaling is LongRoPE
  bool has_grid = false;        // mrope_section places images, and changes nothing for text
  bool grows_queries = false;   // by llama_4_scaling_beta
};

// From rope_theta and rope_scaling, or from rope_parameters.
RopeSpec read_rope(const ConfigReader& config, const RopeRules& rules);

// The same where rope_parameters has a section for each type of layer. In the older spelling the base is
// under `base_key`, if that is not empty, and rope_scaling is for full attention alone.
RopeSpec read_layer_rope(const ConfigReader& config, std::string_view layer_type, std::string_view base_key,
                         const RopeRules& rules);

}  // namespace strata::models
