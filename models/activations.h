#pragma once

#include <array>
#include <cstdint>

#include "core/tensor.h"
#include "models/tensor_share.h"

namespace strata::models {

// How long an activation is needed. UnitCost describes each.
enum class Region : uint8_t { kept, cheap, pending, workspace };
constexpr int kRegionCount = 4;

// The values of an activation.
enum class Values : uint8_t {
  working,  // in the working dtype
  fp32,
  held,  // in the working dtype, and only of the tokens that this rank holds

  // Of Batch::exchanged_tokens.
  exchanged,       // in the working dtype
  exchanged_fp32,  // or i32
};

// Values per token, by kind.
struct TokenWidth {
  std::array<int64_t, 5> columns = {};

  int64_t& operator[](Values values) { return columns[static_cast<int>(values)]; }

  int64_t bytes(int64_t tokens, int64_t exchanged_tokens, const TensorShare& share, DType dtype) const {
    const auto [working, fp32, held, exchanged, exchanged_fp32] = columns;
    return (tokens * working + share.held_tokens(tokens) * held + exchanged_tokens * exchanged) *
               size_of(dtype) +
           (tokens * fp32 + exchanged_tokens * exchanged_fp32) * size_of(DType::f32);
  }
};

// A [tokens, columns] matrix in one of a unit's regions.
struct Activation {
  Region region = Region::workspace;
  int64_t columns = 0;
  Values values = Values::working;
  TokenWidth before;  // what precedes it in the region
};

// The activations of one unit. Sizes and addresses both follow from these declarations.
class ActivationLayout {
 public:
  explicit ActivationLayout(const TensorShare& share) : share_(share) {}

  Activation declare(Region region, int64_t columns, Values values = Values::working) {
    TokenWidth& width = widths_[static_cast<int>(region)];
    const Activation activation = {region, columns, values, width};
    width[values] += columns;
    return activation;
  }

  int64_t bytes(Region region, int64_t tokens, DType dtype) const {
    return widths_[static_cast<int>(region)].bytes(tokens, tokens, share_, dtype);
  }

  const TensorShare& share() const { return share_; }

 private:
  TensorShare share_;
  std::array<TokenWidth, kRegionCount> widths_;
};

}  // namespace strata::models
