#include "models/layers/norm.h"

#include "models/layers/tensor_parallel.h"

namespace strata::models {

Norm::Norm(const NormSpec& spec, int64_t width, UnitGroups& groups, bool is_stored_in_fp32)
    : kind_(spec.kind == NormSpec::Kind::rms ? ops::NormKind::rms : ops::NormKind::layer),
      epsilon_(static_cast<float>(spec.epsilon)),
      offset_(static_cast<float>(spec.offset)),
      width_(width),
      weight_(groups.declare(kNorms, {Piece::whole({.name = spec.name + "." + spec.weight,
                                                    .shape = {width},
                                                    .initializer = {.mean = 1 - offset_},
                                                    .is_stored_in_fp32 = is_stored_in_fp32})})) {
  if (kind_ == ops::NormKind::layer)
    bias_ = groups.declare(kNorms, {Piece::whole({spec.name + ".bias", {width}})});
}

ops::Norm Norm::forward_op(const UnitContext& context, ConstTensor x, Tensor y) const {
  return {.kind = kind_,
          .epsilon = epsilon_,
          .x = x,
          .weight = context.weight(weight_),
          .bias = context.weight(bias_),
          .y = y,
          .offset = offset_,
          .width = width_};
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
          .accumulate =
              weight_.rows > 0 && context.accumulates(weight_.frozen() && bias_.rows > 0 ? bias_ : weight_),
          .offset = offset_,
          .width = width_};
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

SplitNorm::SplitNorm(const Norm& norm, int64_t all_columns, ActivationLayout& layout)
    : norm_(norm),
      whole_x_(layout.declare(Region::cheap, layout.share().degree > 1 ? all_columns : 0)),
      whole_y_(layout.declare(Region::workspace, whole_x_.columns)) {}

void SplitNorm::forward(const UnitContext& context, ConstTensor x, Tensor y) const {
  if (context.share.degree == 1) return context.launch(norm_.forward_op(context, x, y));
  tensor_parallel::spread_columns(context, x, context[whole_x_]);
  tensor_parallel::sum(context, context[whole_x_], context[whole_x_]);
  context.launch(norm_.forward_op(context, context[whole_x_], context[whole_y_]));
  context.launch(ops::Convert{.x = tensor_parallel::own_columns(context, context[whole_y_]), .y = y});
}

void SplitNorm::backward(const UnitContext& context, ConstTensor x, Tensor gradient) const {
  if (context.share.degree == 1) return context.launch(norm_.backward_op(context, x, gradient));
  const Tensor whole = context[whole_y_];
  tensor_parallel::spread_columns(context, gradient, whole);
  norm_.backward(context, context[whole_x_], whole, whole);
  context.launch(ops::Convert{.x = tensor_parallel::own_columns(context, whole), .y = gradient});
}

}  // namespace strata::models
