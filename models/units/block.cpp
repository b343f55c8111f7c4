#include "models/units/block.h"

#include <algorithm>

#include "models/layers/tensor_parallel.h"

namespace strata {

using tensor_parallel::declare_room;
using tensor_parallel::whole_of;

Block::Block(const BlockSpec& spec, Model& model, UnitGroups groups)
    : name_(spec.name),
      width_(model.width),
      layout_(model.share),
      attention_norm_(spec.attention_norm, width_, groups),
      attention_(spec.attention, width_, groups, layout_),
      mlp_norm_(spec.mlp_norm, width_, groups),
      mlp_(spec.mlp, width_, groups, layout_),
      attention_input_(layout_.declare(Region::cheap, width_)),
      mlp_input_(layout_.declare(Region::cheap, width_)),
      middle_(layout_.declare(Region::kept, width_, Values::held)),
      d_middle_(layout_.declare(Region::pending, width_)),
      partial_(declare_room(Region::workspace, width_, model.share, layout_)),
      d_output_(declare_room(Region::pending, width_, model.share, layout_)),
      groups_(groups.finish()) {
  const auto same_window = [&](const ops::AttentionShape& shape) {
    return shape.window == spec.attention.window;
  };
  if (std::none_of(model.attention_shapes.begin(), model.attention_shapes.end(), same_window)) {
    model.attention_shapes.push_back(attention_.shape());
  }
}

UnitCost Block::cost(const BatchShape& shape) const {
  const auto bytes = [&](Region region) { return layout_.bytes(region, shape.tokens, shape.dtype); };
  return {.name = name_,
          .groups = groups_,
          .output_bytes = layout_.share().held_tokens(shape.tokens) * width_ * size_of(shape.dtype),
          .kept_bytes = bytes(Region::kept),
          .cheap_bytes = bytes(Region::cheap),
          .pending_bytes = bytes(Region::pending),
          .workspace_bytes = bytes(Region::workspace),
          .flops_per_token = attention_.flops_per_token(shape.sequence_length) + mlp_.flops_per_token(),
          .cache_bytes = attention_.cache_bytes(shape)};
}

template <typename Sublayer>
void Block::add_sublayer(const UnitContext& context, const Sublayer& sublayer, ConstTensor x,
                         ConstTensor residual, Tensor y) const {
  if (context.share.degree == 1 || y.empty()) return sublayer.forward(context, x, residual, y);
  // The residual is larger than the partial results, so it joins them last, and is rounded only once.
  const Tensor partial = whole_of(context, y, context[partial_]);
  sublayer.forward(context, x, {}, partial);
  tensor_parallel::sum(context, partial, y);
  context.launch(ops::Add{.x = residual, .y = y});
}

void Block::forward(const UnitContext& context) const {
  attention_norm_.forward(context, context.input, context[attention_input_]);
  add_sublayer(context, attention_, context[attention_input_], context.input, context[middle_]);
  mlp_norm_.forward(context, context[middle_], context[mlp_input_]);
  add_sublayer(context, mlp_, context[mlp_input_], context[middle_], context.output);
}

void Block::restore_cheap(const UnitContext& context) const {
  attention_norm_.forward(context, context.input, context[attention_input_]);
  attention_.restore_cheap(context);
  mlp_norm_.forward(context, context[middle_], context[mlp_input_]);
  mlp_.restore_cheap(context);
}

void Block::backward_input(const UnitContext& context) const {
  const Tensor d_middle = context[d_middle_];
  if (context.share.splits_sequence) tensor_parallel::gather(context, context.d_output, context[d_output_]);
  mlp_.backward_input(context, whole_of(context, context.d_output, context[d_output_]), d_middle);
  mlp_norm_.backward(context, context[middle_], d_middle, d_middle, context.d_output);

  const Tensor partial = whole_of(context, context.d_input, context[partial_]);
  attention_.backward_input(context, d_middle, partial);
  attention_norm_.backward(context, context.input, partial, context.d_input, d_middle);
}

void Block::backward_weights(const UnitContext& context) const {
  attention_.backward_weights(context, context[attention_input_], context[d_middle_]);
  mlp_.backward_weights(context, context[mlp_input_],
                        whole_of(context, context.d_output, context[d_output_]));
}

}  // namespace strata
