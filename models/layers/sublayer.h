#pragma once

#include <optional>

#include "models/skips.h"
#include "models/unit_groups.h"

namespace strata::models {

// Where a sublayer of a block that is being built declares what it needs.
struct BlockParts {
  Model& model;
  UnitGroups& groups;
  ActivationLayout& layout;
  const Skips& skips;
};

// A forward pass that takes each token by itself, as three kernels.
struct TwoProducts {
  ops::Linear up;
  ops::Activation activation;
  ops::Linear down;
};

// The body of a residual branch, such as attention or an MLP. It takes the whole [T, width] matrix, and gives
// this tensor-parallel rank's part of a sum. Its constructor declares its parameters and activations; see
// Unit for what each call may touch.
class Sublayer {
 public:
  virtual ~Sublayer() = default;

  virtual double flops_per_token(int64_t sequence_length) const = 0;            // forward
  virtual int64_t cache_bytes(const BatchShape& /*shape*/) const { return 0; }  // in generation

  // A sublayer with experts is called for each of their pieces, as UnitCost describes. Its result is whole
  // after the last call.
  struct Experts {
    int pieces = 1;
    double frozen_flops_per_token = 0;
    Activation input;  // where the block is to put x, which the other calls read too
  };
  virtual std::optional<Experts> experts() const { return {}; }

  // y = residual + f(x), where `residual` may be empty. With an empty `y`, only restores what the backward
  // pass needs.
  virtual void forward(const UnitContext& context, ConstTensor x, ConstTensor residual, Tensor y) const = 0;

  // `forward` without a residual, if it is of that form. The block can then cut it around its collectives.
  virtual std::optional<TwoProducts> as_products(const UnitContext& /*context*/, ConstTensor /*x*/,
                                                 Tensor /*y*/) const {
    return {};
  }

  virtual void restore_cheap(const UnitContext& context) const = 0;
  virtual void backward_input(const UnitContext& context, ConstTensor dy, Tensor dx) const = 0;
  virtual void backward_weights(const UnitContext& context, ConstTensor x, ConstTensor dy) const = 0;
};

}  // namespace strata::models
