#pragma once

// A block is a list of residual branches. A family describes it in a BlockSpec, which is lowered to those.

#include <memory>
#include <optional>
#include <vector>

#include "models/layers/norm.h"
#include "models/layers/sublayer.h"

namespace strata::models {

// output = input + scale * after(body(before(input)))
struct Branch {
  std::optional<Norm> before;
  std::unique_ptr<Sublayer> body;
  std::optional<Norm> after;
  float scale = 1;
};

// Builds one rank's share of that block of the model.
std::vector<Branch> lower_block(int64_t block, const BlockParts& parts);

// The values that go from one block to others.
std::vector<SkipRoute> skip_routes(const Architecture& architecture);

}  // namespace strata::models
