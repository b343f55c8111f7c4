#pragma once

#include <string>
#include <vector>

#include "models/model.h"

namespace strata::engine {

// For each of the model's groups, the runs of its slab that weight decay applies to, in rising order: the
// matrices that no pattern of optimizer.no_decay matches.
std::vector<std::vector<Range>> decayed_runs(const Model& model, const std::vector<std::string>& no_decay);

}  // namespace strata::engine
