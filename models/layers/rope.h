#pragma once

#include <cstdint>
#include <vector>

#include "models/config_reader.h"

namespace strata::models {

// Rotary positions. The arithmetic is fp32, as in transformers: at long positions its rounding is part of
// what a model was trained with.
struct Rope {
  static constexpr int64_t kMaxPositions = int64_t{1} << 40;

  std::vector<float> frequencies;  // radians per position, for each pair of a head's elements
  float amplitude = 1;

  // From rope_theta and rope_scaling, or from rope_parameters.
  static Rope read(const ConfigReader& config, int64_t head_size, int64_t max_positions, double usual_base);

  bool operator==(const Rope&) const = default;
  int64_t head_size() const { return 2 * static_cast<int64_t>(frequencies.size()); }

  // [positions, head_size], as ops::Rope takes it.
  std::vector<float> table(int64_t positions) const;
};

}  // namespace strata::models
