#pragma once

#include <array>
#include <cstdint>

#include "core/tensor.h"

namespace strata {

// How long an activation is needed. UnitCost describes each.
enum class Region : uint8_t { kept, cheap, pending, workspace };
constexpr int kRegionCount = 4;

// Values per token, some in the working dtype and some always fp32.
struct TokenWidth {
  int64_t working = 0;
  int64_t fp32 = 0;

  int64_t bytes(DType dtype) const { return working * size_of(dtype) + fp32 * size_of(DType::f32); }
};

// A [tokens, columns] matrix in one of a unit's regions.
struct Activation {
  Region region = Region::workspace;
  int64_t columns = 0;
  bool fp32 = false;
  TokenWidth before;  // what precedes it in the region
};

// The activations of one unit. Sizes and addresses both follow from these declarations.
class ActivationLayout {
 public:
  Activation declare(Region region, int64_t columns) {
    TokenWidth& width = widths_[static_cast<int>(region)];
    const Activation activation = {region, columns, false, width};
    width.working += columns;
    return activation;
  }

  Activation declare_fp32(Region region, int64_t columns) {
    TokenWidth& width = widths_[static_cast<int>(region)];
    const Activation activation = {region, columns, true, width};
    width.fp32 += columns;
    return activation;
  }

  int64_t bytes(Region region, int64_t tokens, DType dtype) const {
    return tokens * widths_[static_cast<int>(region)].bytes(dtype);
  }

 private:
  std::array<TokenWidth, kRegionCount> widths_;
};

}  // namespace strata
