#pragma once

// Rotary positions. The arithmetic is fp32, as in transformers: at long positions its rounding is part of
// what a model was trained with.

#include <cstdint>
#include <vector>

#include "models/model.h"

namespace strata::models {

// As ops::Rope takes it: a row for each position, and with long frequencies as many again.
std::vector<float> rope_table(const RopeSpec& rope, int64_t positions);
int64_t floats_per_position(const RopeSpec& rope);

// Turns heads by one of the model's tables.
class Rope {
 public:
  // Adds its table to `model`.
  Rope(const RopeSpec& spec, int64_t head_size, Model& model);

  ops::Rope op(const UnitContext& context, Tensor heads, bool backward) const;

 private:
  int64_t start_, floats_;  // among the constants, for each position
  int64_t rotated_, head_size_;
};

}  // namespace strata::models
