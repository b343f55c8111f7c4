#pragma once

#include <algorithm>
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

// What only a job with products in FP8 needs. It follows a region's other activations.
struct Fp8Bytes {
  int64_t per_token = 0, fixed = 0;

  int64_t of(int64_t tokens) const { return round_up(tokens * per_token + fixed, 256); }
};

struct Fp8Activation {
  Region region = Region::workspace;
  Fp8Bytes before;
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

  Fp8Activation declare_fp8(Region region, Fp8Bytes bytes) {
    Fp8Bytes& all = fp8_[static_cast<int>(region)];
    const Fp8Activation activation = {region, all};
    all = {all.per_token + bytes.per_token, all.fixed + bytes.fixed + kFp8Gap};
    return activation;
  }

  // All layers share the end of the workspace, for the factors of one product at a time.
  void reserve_fp8_factors(Fp8Bytes bytes) {
    fp8_factors_ = {std::max(fp8_factors_.per_token, bytes.per_token),
                    std::max(fp8_factors_.fixed, bytes.fixed)};
  }
  Fp8Activation fp8_factors() const { return {Region::workspace, fp8_[static_cast<int>(Region::workspace)]}; }

  int64_t offset_of(const Fp8Activation& activation, int64_t tokens, DType dtype) const {
    return round_up(bytes(activation.region, tokens, dtype), 256) + activation.before.of(tokens);
  }

  int64_t bytes_with_fp8(Region region, int64_t tokens, DType dtype) const {
    return offset_of({region, fp8_[static_cast<int>(region)]}, tokens, dtype) +
           (region == Region::workspace ? fp8_factors_.of(tokens) : 0);
  }

  const TensorShare& share() const { return share_; }

 private:
  static constexpr int64_t kFp8Gap = 256;  // leaves room to align the next

  TensorShare share_;
  std::array<TokenWidth, kRegionCount> widths_;
  std::array<Fp8Bytes, kRegionCount> fp8_;
  Fp8Bytes fp8_factors_;
};

}  // namespace strata::models
