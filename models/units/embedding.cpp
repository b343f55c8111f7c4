#include "models/units/embedding.h"

namespace strata {
namespace {

void add_rows(const UnitContext& context, const BoundGroup& group, const Slot& table, ConstTensor ids,
              int32_t skipped_id) {
  if (!group.accumulate) context.launch(ops::Zero{group.gradients});
  context.launch(ops::EmbeddingBackward{
      .ids = ids, .dy = context.d_output, .dtable = group.gradient(table), .skipped_id = skipped_id});
}

}  // namespace

TokenTable TokenTable::declare(const std::string& name, float deviation, Model& model) {
  const int group = model.add_group();
  const Parameter table = {name, {model.vocabulary_size, model.width}, {.deviation = deviation}};
  return {group, model.groups[group].declare({table}, /*row_multiple=*/128)};
}

Embedding::Embedding(const EmbeddingSpec& spec, Model& model)
    : groups_{spec.tokens.group}, tokens_(spec.tokens.slot), padding_id_(spec.padding_id) {
  if (spec.positions) {
    groups_.push_back(model.add_group());
    positions_ = model.groups.back().declare({*spec.positions});
  }
}

UnitCost Embedding::cost(const BatchShape& shape) const {
  return {.name = "embedding",
          .groups = groups_,
          .output_bytes = shape.tokens * tokens_.columns * size_of(shape.dtype)};
}

void Embedding::forward(const UnitContext& context) const {
  context.launch(ops::Embedding{
      .ids = context.batch.ids, .table = context.groups[0].weight(tokens_), .y = context.output});
  if (positions_.rows == 0) return;
  context.launch(ops::Embedding{.ids = context.batch.positions,
                                .table = context.groups[1].weight(positions_),
                                .y = context.output,
                                .accumulate = true});
}

void Embedding::backward_weights(const UnitContext& context) const {
  add_rows(context, context.groups[0], tokens_, context.batch.ids, padding_id_);
  if (positions_.rows > 0) add_rows(context, context.groups[1], positions_, context.batch.positions, -1);
}

}  // namespace strata
