#include "models/units/block.h"

#include <algorithm>

namespace strata {

Block::Block(const BlockSpec& spec, Model& model)
    : name_(spec.name),
      width_(model.width),
      group_(model.add_group()),
      attention_norm_(spec.attention_norm, width_, model.groups[group_]),
      attention_(spec.attention, width_, model.groups[group_], layout_),
      mlp_norm_(spec.mlp_norm, width_, model.groups[group_]),
      mlp_(spec.mlp, width_, model.groups[group_], layout_),
      attention_input_(layout_.declare(Region::cheap, width_)),
      mlp_input_(layout_.declare(Region::cheap, width_)),
      middle_(layout_.declare(Region::kept, width_)),
      d_middle_(layout_.declare(Region::pending, width_)) {
  const auto same_window = [&](const ops::AttentionShape& shape) {
    return shape.window == spec.attention.shape.window;
  };
  if (std::none_of(model.attention_shapes.begin(), model.attention_shapes.end(), same_window)) {
    model.attention_shapes.push_back(spec.attention.shape);
  }
}

UnitCost Block::cost(const BatchShape& shape) const {
  const auto bytes = [&](Region region) { return layout_.bytes(region, shape.tokens, shape.dtype); };
  return {.name = name_,
          .groups = {group_},
          .output_bytes = shape.tokens * width_ * size_of(shape.dtype),
          .kept_bytes = bytes(Region::kept),
          .cheap_bytes = bytes(Region::cheap),
          .pending_bytes = bytes(Region::pending),
          .workspace_bytes = bytes(Region::workspace),
          .flops_per_token = attention_.flops_per_token(shape.sequence_length) + mlp_.flops_per_token()};
}

void Block::forward(const UnitContext& context) const {
  attention_norm_.forward(context, context.input, context[attention_input_]);
  attention_.forward(context, context[attention_input_], context.input, context[middle_]);
  mlp_norm_.forward(context, context[middle_], context[mlp_input_]);
  mlp_.forward(context, context[mlp_input_], context[middle_], context.output);
}

void Block::restore_cheap(const UnitContext& context) const {
  attention_norm_.forward(context, context.input, context[attention_input_]);
  attention_.restore_cheap(context);
  mlp_norm_.forward(context, context[middle_], context[mlp_input_]);
  mlp_.restore_cheap(context);
}

void Block::backward_input(const UnitContext& context) const {
  mlp_.backward_input(context, context.d_output, context[d_middle_]);
  mlp_norm_.backward(context, context[middle_], context[d_middle_], context.d_output);
  attention_.backward_input(context, context[d_middle_], context.d_input);
  attention_norm_.backward(context, context.input, context.d_input, context[d_middle_]);
}

void Block::backward_weights(const UnitContext& context) const {
  attention_.backward_weights(context, context[attention_input_], context[d_middle_]);
  mlp_.backward_weights(context, context[mlp_input_], context.d_output);
}

}  // namespace strata
