#include "models/units/head.h"

#include <algorithm>

namespace strata {

TokenTable head_table(bool tied, const TokenTable& embedding, float deviation, Model& model) {
  const std::string name = "lm_head.weight";
  if (!tied) return TokenTable::declare(name, deviation, model);
  model.naming.tied_copy = name;
  model.naming.tied_source = model.groups[embedding.group].members().front().parameter.name;
  return embedding;
}

Head::Head(const NormSpec& norm, const TokenTable& table, Model& model)
    : classes_(model.vocabulary_size),
      table_(table),
      norm_group_(model.add_group()),
      norm_(norm, model.width, model.groups[norm_group_]),
      normed_(layout_.declare(Region::workspace, model.width)),
      losses_(layout_.declare_fp32(Region::workspace, 1)) {}

UnitCost Head::cost(const BatchShape& shape) const {
  const int64_t logit_bytes = shape.logit_tokens * table_.slot.rows * size_of(shape.dtype);
  return {.name = "head",
          .groups = {norm_group_, table_.group},
          .workspace_bytes = layout_.bytes(Region::workspace, shape.tokens, shape.dtype) + logit_bytes,
          .flops_per_token = 2.0 * static_cast<double>(classes_ * table_.slot.columns),
          .fuses_backward = true};
}

void Head::forward(const UnitContext& context) const {
  norm_.forward(context, context.input, context[normed_]);
  if (!context.last_logits.empty()) predict(context);
  if (!context.loss.empty()) score(context);
  if (!context.d_input.empty()) norm_.backward(context, context.input, context.d_input);
}

Tensor Head::logits(const UnitContext& context, int64_t tokens) const {
  const DType dtype = context.shape.dtype;
  std::byte* start = context[normed_].data + layout_.bytes(Region::workspace, context.batch.tokens(), dtype);
  return Tensor::matrix(start, dtype, tokens, table_.slot.rows);
}

void Head::score(const UnitContext& context) const {
  const BoundGroup& group = context.groups[1];
  const ConstTensor table = group.weight(table_.slot);
  const int64_t tokens = context.batch.tokens();
  const Tensor losses = Tensor::vector(context[losses_].data, DType::f32, tokens);
  const bool backward = !context.d_input.empty();

  for (int64_t first = 0; first < tokens; first += context.shape.logit_tokens) {
    const int64_t count = std::min(context.shape.logit_tokens, tokens - first);
    const Tensor x = context[normed_].slice_rows(first, count);
    const Tensor chunk = logits(context, count);  // the logits, then their gradient
    context.launch(ops::Linear{.x = x, .weight = table, .y = chunk});
    context.launch(ops::CrossEntropy{.logits = chunk,
                                     .targets = context.batch.targets.slice_columns(first, count),
                                     .classes = classes_,
                                     .losses = losses.slice_columns(first, count),
                                     .backward = backward,
                                     .gradient_scale = context.loss_scale});
    if (!backward) continue;
    context.launch(ops::LinearBackwardInput{
        .dy = chunk, .weight = table, .dx = context.d_input.slice_rows(first, count)});
    context.launch(ops::LinearBackwardWeights{.dy = chunk,
                                              .x = x,
                                              .dweight = group.gradient(table_.slot),
                                              .accumulate = group.accumulate || first > 0});
  }
  context.launch(ops::Sum{.x = losses, .total = context.loss, .accumulate = context.accumulate_loss});
}

void Head::predict(const UnitContext& context) const {
  const Tensor row = logits(context, 1);
  context.launch(ops::Linear{.x = context[normed_].slice_rows(context.batch.real_tokens - 1, 1),
                             .weight = context.groups[1].weight(table_.slot),
                             .y = row});
  context.launch(ops::Convert{.x = row.slice_columns(0, classes_), .y = context.last_logits});
}

}  // namespace strata
