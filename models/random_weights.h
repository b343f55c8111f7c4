#pragma once

#include <cstdint>
#include <span>

#include "models/parameter.h"

namespace strata::models {

// Elements [first, first + values.size()) of the parameter's initial weights. Each is a function of the seed,
// the parameter's name and the element's index alone, so any layout starts from the same model.
void draw_weights(const Parameter& parameter, uint64_t seed, int64_t first, std::span<float> values,
                  int threads);

}  // namespace strata::models
