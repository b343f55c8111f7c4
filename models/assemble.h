#pragma once

#include "models/model.h"

namespace strata::models {

// The units and groups of `origin`'s architecture, for one rank's share of it.
Model assemble(const Model& origin, const TensorShare& share, const Tuning& tuning);

}  // namespace strata::models
