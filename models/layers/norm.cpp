#include "models/layers/norm.h"

namespace strata {

Norm::Norm(const NormSpec& spec, int64_t width, ParameterGroup& group)
    : kind_(spec.kind),
      epsilon_(spec.epsilon),
      weight_(group.declare({{spec.name + ".weight", {width}, {.mean = 1}}})) {
  if (kind_ == ops::NormKind::layer) bias_ = group.declare({{spec.name + ".bias", {width}}});
}

void Norm::forward(const UnitContext& context, ConstTensor x, Tensor y) const {
  const BoundGroup& group = context.groups[0];
  context.launch(ops::Norm{.kind = kind_,
                           .epsilon = epsilon_,
                           .x = x,
                           .weight = group.weight(weight_),
                           .bias = group.weight(bias_),
                           .y = y});
}

void Norm::backward(const UnitContext& context, ConstTensor x, Tensor gradient, ConstTensor dresidual) const {
  const BoundGroup& group = context.groups[0];
  context.launch(ops::NormBackward{.kind = kind_,
                                   .epsilon = epsilon_,
                                   .x = x,
                                   .weight = group.weight(weight_),
                                   .dy = gradient,
                                   .dresidual = dresidual,
                                   .dx = gradient,
                                   .dweight = group.gradient(weight_),
                                   .dbias = group.gradient(bias_),
                                   .accumulate = group.accumulate});
}

}  // namespace strata
