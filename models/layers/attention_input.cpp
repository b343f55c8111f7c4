#include "models/layers/attention_input.h"

namespace strata::models {

void AttentionInput::add_norm(const Norm& norm, bool spans_heads, ActivationLayout& layout) {
  normed_ = layout.declare(Region::cheap, columns_.count);
  if (spans_heads) {
    spanning_norm_.emplace(norm, columns_.count * layout.share().degree, layout);
  } else {
    head_norm_ = norm;
  }
}

void AttentionInput::rotate_in_place(const UnitContext& context, Tensor projected) const {
  if (rope_ && !normed_)
    context.launch(rope_->op(context, projected.slice_columns(columns_), /*backward=*/false));
}

// A back end may do a head's norm and its RoPE in one kernel: see Stream::launch_pair.
void AttentionInput::normalise(const UnitContext& context, ConstTensor projected) const {
  if (!normed_) return;
  const ConstTensor x = projected.slice_columns(columns_);
  const Tensor y = context[*normed_];
  if (head_norm_ && rope_)
    return context.stream->launch_pair(head_norm_->forward_op(context, x, y),
                                       rope_->op(context, y, /*backward=*/false));
  if (head_norm_) context.launch(head_norm_->forward_op(context, x, y));
  if (spanning_norm_) spanning_norm_->forward(context, x, y);
  if (rope_) context.launch(rope_->op(context, y, /*backward=*/false));
}

ConstTensor AttentionInput::result(const UnitContext& context, ConstTensor projected) const {
  return normed_ ? context[*normed_] : projected.slice_columns(columns_);
}

void AttentionInput::backward(const UnitContext& context, ConstTensor projected, Tensor gradient) const {
  const ConstTensor x = projected.slice_columns(columns_);
  if (head_norm_ && rope_)
    return context.stream->launch_pair(rope_->op(context, gradient, /*backward=*/true),
                                       head_norm_->backward_op(context, x, gradient));
  if (rope_) context.launch(rope_->op(context, gradient, /*backward=*/true));
  if (head_norm_) context.launch(head_norm_->backward_op(context, x, gradient));
  if (spanning_norm_) spanning_norm_->backward(context, x, gradient);
}

}  // namespace strata::models
