#include "models/layers/mlp.h"

namespace strata::models {

Mlp::Mlp(const MlpSpec& spec, int64_t width, UnitGroups& groups, ActivationLayout& layout)
    : kind_(kind_of(spec.activation)),
      up_(Linear::split_by_outputs(
          spec.up, width,
          std::vector<int64_t>(spec.up_holds_gate ? 2 : spec.up.names.size(), spec.hidden_width), groups,
          layout)),
      down_(Linear::split_by_inputs(spec.down, spec.hidden_width, width, groups, layout)),
      raised_(layout.declare(Region::kept, up_.outputs())),
      d_raised_(layout.declare(Region::pending, up_.outputs())),
      activated_(layout.declare(Region::cheap, down_.inputs())),
      d_activated_(up_.outputs() == down_.inputs() ? d_raised_
                                                   : layout.declare(Region::workspace, down_.inputs())),
      maxima_(layout) {}

void Mlp::forward(const UnitContext& context, ConstTensor x, ConstTensor residual, Tensor y) const {
  const ops::Activation activation = {kind_, context[raised_], context[activated_]};
  UnitContext own = context;
  if (down_.takes_fp8(context)) {
    up_.forward(context, x, context[raised_]);
    maxima_.launch(own, activation, activation.y);
  } else {
    up_.forward_into(context, x, context[raised_], activation);
  }
  down_.forward(own, activation.y, y, residual);
}

std::optional<TwoProducts> Mlp::as_products(const UnitContext& context, ConstTensor x, Tensor y) const {
  const auto up = up_.as_product(context, x, context[raised_]);
  const auto down = down_.as_product(context, context[activated_], y);
  if (!up || !down) return {};
  return TwoProducts{*up, {kind_, context[raised_], context[activated_]}, *down};
}

void Mlp::restore_cheap(const UnitContext& context) const {
  context.launch(ops::Activation{.kind = kind_, .x = context[raised_], .y = context[activated_]});
}

void Mlp::backward_input(const UnitContext& context, ConstTensor dy, Tensor dx) const {
  const ops::ActivationBackward activation = {kind_, context[raised_], context[d_activated_],
                                              context[d_raised_]};
  UnitContext own = context;
  if (up_.takes_fp8(context)) {
    down_.backward_input(context, dy, context[d_activated_]);
    maxima_.launch(own, activation, activation.dx);
  } else {
    down_.backward_into(context, dy, context[d_activated_], activation);
  }
  up_.backward_input(own, activation.dx, dx);
}

void Mlp::backward_weights(const UnitContext& context, ConstTensor x, ConstTensor dy) const {
  up_.backward_weights(context, x, context[d_raised_]);
  down_.backward_weights(context, context[activated_], dy);
}

}  // namespace strata::models
