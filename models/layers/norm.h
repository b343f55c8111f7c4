#pragma once

#include "models/unit_groups.h"
#include "strata/family.h"

namespace strata::models {

// Normalises each run of `width` columns.
class Norm {
 public:
  Norm(const NormSpec& spec, int64_t width, UnitGroups& groups);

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
  ops::NormKind kind_;
  float epsilon_;
  ParameterView weight_, bias_;
};

}  // namespace strata::models
