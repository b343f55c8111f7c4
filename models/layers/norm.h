#pragma once

#include "models/unit_groups.h"
#include "strata/family.h"

namespace strata::models {

// Normalises each run of `width` columns.
class Norm {
 public:
  Norm(const NormSpec& spec, int64_t width, UnitGroups& groups, bool is_stored_in_fp32 = false);

  // An RMS norm without weights.
  Norm(double epsilon, int64_t width) : epsilon_(static_cast<float>(epsilon)), offset_(1), width_(width) {}

  // These two only describe their ops, so that the caller can pair them with others.
  ops::Norm forward_op(const UnitContext& context, ConstTensor x, Tensor y) const;

  // Turns `gradient` from y's into x's, plus `dresidual`. Also takes the gradients of the parameters.
  ops::NormBackward backward_op(const UnitContext& context, ConstTensor x, Tensor gradient,
                                ConstTensor dresidual = {}) const;

  // The start of a sublayer: the whole `y`, from the `x` that the rank holds.
  void forward(const UnitContext& context, ConstTensor x, Tensor y) const;

  // The way back: `dx`, held or whole, from each rank's `partial` gradient of y, which is overwritten. Each
  // rank works on its own rows.
  void backward(const UnitContext& context, ConstTensor x, Tensor partial, Tensor dx,
                ConstTensor dresidual = {}) const;

 private:
  ops::NormKind kind_ = ops::NormKind::rms;
  float epsilon_, offset_;
  int64_t width_;
  ParameterView weight_, bias_;
};

// A norm whose runs may cross the borders between tensor-parallel ranks, each of which has an equal part of
// the columns. They put the whole matrix together for it.
class SplitNorm {
 public:
  SplitNorm(const Norm& norm, int64_t all_columns, ActivationLayout& layout);

  // Both take the rank's columns. The first also restores what the second needs.
  void forward(const UnitContext& context, ConstTensor x, Tensor y) const;
  void backward(const UnitContext& context, ConstTensor x, Tensor gradient) const;

 private:
  Norm norm_;
  Activation whole_x_, whole_y_;  // [T, all_columns], with several ranks; the second serves the gradient too
};

}  // namespace strata::models
