#include "models/layers/short_convolution.h"

namespace strata::models {

ShortConvolution::ShortConvolution(const ShortConvolutionSpec& spec, const BlockParts& parts)
    : in_(Linear::split_by_outputs(spec.in, parts.model.width, std::vector(3, parts.model.width),
                                   parts.groups, parts.layout)),
      convolution_(spec.convolution, {parts.model.width}, /*silu=*/false, parts.groups, parts.layout.share()),
      out_(Linear::split_by_inputs(spec.out, parts.model.width, parts.model.width, parts.groups,
                                   parts.layout)),
      channels_(convolution_.channels()),
      projected_(parts.layout.declare(Region::kept, in_.outputs())),
      d_projected_(parts.layout.declare(Region::pending, in_.outputs())),
      product_(parts.layout.declare(Region::cheap, channels_)),
      d_product_(parts.layout.declare(Region::workspace, channels_)),
      convolved_(parts.layout.declare(Region::cheap, channels_)),
      d_convolved_(parts.layout.declare(Region::workspace, channels_)),
      gated_(parts.layout.declare(Region::cheap, channels_)) {
  parts.model.evenly_split.emplace("channels of a convolution", parts.model.width);
}

void ShortConvolution::forward(const UnitContext& context, ConstTensor x, ConstTensor residual,
                               Tensor y) const {
  in_.forward(context, x, context[projected_]);
  restore_cheap(context);
  out_.forward(context, context[gated_], y, residual);
}

void ShortConvolution::restore_cheap(const UnitContext& context) const {
  constexpr auto kPlain = ops::ActivationKind::identity;
  const Tensor projected = context[projected_];
  context.launch(ops::Activation{kPlain, section(projected, kB), context[product_], section(projected, kU)});
  convolution_.forward(context, context[product_], context[convolved_]);
  context.launch(ops::Activation{kPlain, section(projected, kC), context[gated_], context[convolved_]});
}

void ShortConvolution::backward_input(const UnitContext& context, ConstTensor dy, Tensor dx) const {
  const Tensor projected = context[projected_], d_projected = context[d_projected_],
               d_convolved = context[d_convolved_];
  const auto back_through_gate = [&](Section gate, ConstTensor gradient, ConstTensor factor, Tensor dfactor) {
    context.launch(ops::ActivationBackward{ops::ActivationKind::identity, section(projected, gate), gradient,
                                           section(d_projected, gate), factor, dfactor});
  };
  out_.backward_input(context, dy, d_convolved);
  back_through_gate(kC, d_convolved, context[convolved_], d_convolved);
  convolution_.backward(context, context[product_], d_convolved, context[d_product_]);
  back_through_gate(kB, context[d_product_], section(projected, kU), section(d_projected, kU));
  in_.backward_input(context, d_projected, dx);
}

void ShortConvolution::backward_weights(const UnitContext& context, ConstTensor x, ConstTensor dy) const {
  in_.backward_weights(context, x, context[d_projected_]);
  out_.backward_weights(context, context[gated_], dy);
}

}  // namespace strata::models
