#include "models/layers/norm.h"

#include "models/layers/tensor_parallel.h"

namespace strata {

Norm::Norm(const NormSpec& spec, int64_t width, ParameterGroup& group)
    : kind_(spec.kind),
      epsilon_(spec.epsilon),
      weight_(group.declare({Piece::whole({spec.name + ".weight", {width}, {.mean = 1}})})) {
  if (kind_ == ops::NormKind::layer) bias_ = group.declare({Piece::whole({spec.name + ".bias", {width}})});
}

void Norm::forward(const UnitContext& context, ConstTensor x, Tensor y) const {
  const BoundGroup& group = context.groups[1];
  context.launch(ops::Norm{.kind = kind_,
                           .epsilon = epsilon_,
                           .x = x,
                           .weight = group.weight(weight_),
                           .bias = group.weight(bias_),
                           .y = y});
}

void Norm::backward(const UnitContext& context, ConstTensor x, Tensor gradient, ConstTensor dresidual) const {
  const BoundGroup& group = context.groups[1];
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

void Norm::enter(const UnitContext& context, ConstTensor x, Tensor y) const {
  const Tensor held = tensor_parallel::held_rows(context, y);
  forward(context, x, held);
  tensor_parallel::gather(context, held, y);
}

void Norm::leave(const UnitContext& context, ConstTensor x, Tensor partial, Tensor dx,
                 ConstTensor dresidual) const {
  using tensor_parallel::own_rows;
  const Tensor own = own_rows(context, dx);
  tensor_parallel::sum(context, partial, own);
  backward(context, own_rows(context, x), own, own_rows(context, dresidual));
  tensor_parallel::gather(context, own, dx);
}

}  // namespace strata
