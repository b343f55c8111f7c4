#include "models/layers/layer_embeddings.h"

#include <cmath>
#include <numbers>

#include "models/layers/mlp.h"

namespace strata::models {
namespace {

constexpr float kSumScale = 1 / std::numbers::sqrt2_v<float>;

ParameterView declare_table(const LayerEmbeddingsSpec& spec, int64_t block, const BlockParts& parts) {
  const Parameter table = {
      .name = spec.table + ".weight",
      .shape = {spec.entries, parts.model.layers * spec.width},
      .initializer = {.deviation = static_cast<float>(parts.model.architecture->deviation)},
      .is_looked_up = true};
  const Range own = parts.layout.share().of(spec.width).from(-block * spec.width);
  return parts.groups.declare(kMatrices, {Piece::of_columns(table, own, own.count)});
}

}  // namespace

LayerProjection::LayerProjection(const LayerEmbeddingsSpec& spec, const BlockParts& parts)
    : projection_(Linear::split_by_outputs(spec.projection, parts.model.width,
                                           {parts.model.layers * spec.width}, parts.groups, parts.layout)),
      norm_(Norm(spec.norm, spec.width, parts.groups), parts.model.layers * spec.width, parts.layout),
      result_(parts.skips.made(SkipRoute::Kind::layer_embeddings, parts.layout).value()),
      projected_(parts.layout.declare(Region::kept, projection_.outputs())),
      normed_(parts.layout.declare(Region::workspace, projection_.outputs())),
      d_projected_(parts.layout.declare(Region::pending, projection_.outputs())) {
  parts.model.evenly_split.emplace("values of a per-layer embedding", spec.width);
}

void LayerProjection::forward(const UnitContext& context, ConstTensor x, ConstTensor residual,
                              Tensor y) const {
  projection_.forward(context, x, context[projected_]);
  restore_cheap(context);
  result_.write(context, context[normed_]);
  residual.empty() ? context.launch(ops::Zero{y}) : context.launch(ops::Convert{.x = residual, .y = y});
}

void LayerProjection::restore_cheap(const UnitContext& context) const {
  norm_.forward(context, context[projected_], context[normed_]);
}

void LayerProjection::backward_input(const UnitContext& context, ConstTensor /*dy*/, Tensor dx) const {
  context.launch(ops::Convert{.x = result_.fetch_gradient(context), .y = context[d_projected_]});
  norm_.backward(context, context[projected_], context[d_projected_]);
  projection_.backward_input(context, context[d_projected_], dx);
}

void LayerProjection::backward_weights(const UnitContext& context, ConstTensor x, ConstTensor /*dy*/) const {
  projection_.backward_weights(context, x, context[d_projected_]);
}

LayerInput::LayerInput(const LayerInputSpec& spec, const LayerEmbeddingsSpec& all, int64_t block,
                       const BlockParts& parts)
    : kind_(kind_of(spec.activation)),
      table_scale_(std::sqrt(static_cast<float>(all.width))),
      padding_id_(static_cast<int32_t>(parts.model.architecture->padding_id.value_or(-1))),
      table_(declare_table(all, block, parts)),
      projected_(parts.skips.read(SkipRoute::Kind::layer_embeddings, 0, {block * all.width, all.width},
                                  parts.layout)),
      gate_(Linear::split_by_outputs(spec.gate, parts.model.width, {all.width}, parts.groups, parts.layout)),
      out_(Linear::split_by_inputs(spec.out, all.width, parts.model.width, parts.groups, parts.layout)),
      embedding_(parts.layout.declare(Region::kept, table_.columns)),
      d_embedding_(parts.layout.declare(Region::pending, table_.columns)),
      raised_(parts.layout.declare(Region::kept, table_.columns)),
      d_raised_(parts.layout.declare(Region::pending, table_.columns)),
      gated_(parts.layout.declare(Region::cheap, table_.columns)) {}

void LayerInput::forward(const UnitContext& context, ConstTensor x, ConstTensor residual, Tensor y) const {
  const Tensor embedding = context[embedding_];
  context.launch(ops::Embedding{.ids = context.batch.ids, .table = context.weight(table_), .y = embedding});
  context.launch(ops::Scale{rounded_to(embedding.dtype, table_scale_), embedding});
  projected_.fetch(context);
  context.launch(ops::Add{.x = projected_.fetched(context), .y = embedding});
  context.launch(ops::Scale{kSumScale, embedding});
  gate_.forward(context, x, context[raised_]);
  restore_cheap(context);
  out_.forward(context, context[gated_], y, residual);
}

void LayerInput::restore_cheap(const UnitContext& context) const {
  context.launch(ops::Activation{kind_, context[raised_], context[gated_], context[embedding_]});
}

void LayerInput::backward_input(const UnitContext& context, ConstTensor dy, Tensor dx) const {
  const Tensor gradient = context[d_embedding_];
  out_.backward_input(context, dy, gradient);
  context.launch(ops::ActivationBackward{kind_, context[raised_], gradient, context[d_raised_],
                                         context[embedding_], gradient});
  gate_.backward_input(context, context[d_raised_], dx);
  context.launch(ops::Scale{kSumScale, gradient});
  projected_.add_gradient(context, gradient);
  context.launch(ops::Scale{rounded_to(gradient.dtype, table_scale_), gradient});
}

void LayerInput::backward_weights(const UnitContext& context, ConstTensor x, ConstTensor dy) const {
  gate_.backward_weights(context, x, context[d_raised_]);
  out_.backward_weights(context, context[gated_], dy);
  if (table_.frozen()) return;
  context.launch(ops::EmbeddingBackward{.ids = context.batch.ids,
                                        .dy = context[d_embedding_],
                                        .dtable = context.started_gradient(table_),
                                        .skipped_id = padding_id_});
}

}  // namespace strata::models
