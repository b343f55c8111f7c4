#include "models/layers/norm.h"

#include "models/layers/tensor_parallel.h"

namespace strata::models {

Norm::Norm(const NormSpec& spec, int64_t width, UnitGroups& groups)
    : kind_(spec.kind == NormSpec::Kind::rms ? ops::NormKind::rms : ops::NormKind::layer),
      epsilon_(static_cast<float>(spec.epsilon)),
      weight_(groups.declare(kNorms, {Piece::whole({spec.name + ".weight", {width}, {.mean = 1}})})) {
  if (kind_ == ops::NormKind::layer)
    bias_ = groups.declare(kNorms, {Piece::whole({spec.name + ".bias", {width}})});
}

ops::Norm Norm::forward_op(const UnitContext& context, ConstTensor x, Tensor y) const {
  return {.kind = kind_,
          .epsilon = epsilon_,
          .x = x,
          .weight = context.weight(weight_),
          .bias = context.weight(bias_),
          .y = y};
}

ops::NormBackward Norm::backward_op(const UnitContext& context, ConstTensor x, Tensor gradient,
                                    ConstTensor dresidual) const {
  return {.kind = kind_,
          .epsilon = epsilon_,
          .x = x,
          .weight = context.weight(weight_),
          .dy = gradient,
          .dresidual = dresidual,
          .dx = gradient,
          .dweight = context.gradient(weight_),
          .dbias = context.gradient(bias_),
          .accumulate = context.accumulates(weight_.frozen() && bias_.rows > 0 ? bias_ : weight_)};
}

void Norm::forward(const UnitContext& context, ConstTensor x, Tensor y) const {
  const Tensor held = tensor_parallel::held_rows(context, y);
  context.launch(forward_op(context, x, held));
  tensor_parallel::gather(context, held, y);
}

void Norm::backward(const UnitContext& context, ConstTensor x, Tensor partial, Tensor dx,
                    ConstTensor dresidual) const {
  using tensor_parallel::own_rows;
  const Tensor own = own_rows(context, dx);
  tensor_parallel::sum(context, partial, own);
  context.launch(backward_op(context, own_rows(context, x), own, own_rows(context, dresidual)));
  tensor_parallel::gather(context, own, dx);
}

}  // namespace strata::models
