#include "models/units/head.h"

#include <algorithm>
#include <utility>

#include "models/layers/tensor_parallel.h"

namespace strata::models {
namespace {

Tensor columns_of(Range ids, Tensor logits, const Table& table) {
  return logits.slice_columns(ids.first - (table.held ? table.held->first : 0), ids.count);
}

// y[i] = x[indices[i]], or zeros where that is -1.
ops::Embedding pick_rows(ConstTensor x, ConstTensor indices, Tensor y) {
  return {.ids = indices, .table = x, .y = y, .held = Range{0, x.rows}};
}

}  // namespace

Head::Head(const NormSpec& norm, const Table& table, Model& model, UnitGroups groups)
    : classes_(model.vocabulary_size),
      scale_(static_cast<float>(model.architecture->logit_scale)),
      cap_(static_cast<float>(model.architecture->logit_cap)),
      table_(table),
      norm_(norm, model.width, groups),
      norm_group_(groups.finish().front()),
      layout_(model.share),
      normed_(layout_.declare(Region::workspace, model.width)),
      d_normed_(tensor_parallel::declare_whole(Region::workspace, model.width, layout_)),
      losses_(layout_.declare(Region::workspace, 1, Values::fp32)),
      normalisers_(
          layout_.declare(Region::workspace, table.held ? 2 * model.share.degree : 0, Values::fp32)) {}

UnitCost Head::cost(const BatchShape& shape) const {
  const int64_t chunk_bytes =
      shape.logit_tokens * (table_.view.rows + table_.view.columns) * size_of(shape.dtype);
  UnitCost cost = {
      .name = "head",
      .groups = {table_.group, norm_group_},
      .workspace_bytes = layout_.bytes(Region::workspace, shape.tokens, shape.dtype) + chunk_bytes,
      .flops_per_token = 2.0 * static_cast<double>(classes_ * table_.view.columns) / layout_.share().degree,
      .fuses_backward = true};
  if (table_.trained) cost.groups.push_back(table_.trained->group);
  return cost;
}

void Head::forward(const UnitContext& context) const {
  const Tensor d_normed = tensor_parallel::whole_of(context, context.d_input, context[d_normed_]);
  norm_.forward(context, context.input, context[normed_]);
  if (scale_ != 1) context.launch(ops::Scale{scale_, context[normed_]});  // which is smaller than the logits
  if (!context.last_logits.empty()) predict(context);
  if (!context.loss.empty()) score(context, d_normed);
  if (d_normed.empty()) return;
  if (scale_ != 1) context.launch(ops::Scale{scale_, d_normed});
  norm_.backward(context, context.input, d_normed, context.d_input);
}

Tensor Head::logits(const UnitContext& context, int64_t tokens) const {
  const DType dtype = context.shape.dtype;
  std::byte* start = context[normed_].data + layout_.bytes(Region::workspace, context.batch.tokens(), dtype);
  return Tensor::matrix(start, dtype, tokens, table_.view.rows);
}

ConstTensor Head::input_of(const UnitContext& context, Range rows) const {
  const Tensor normed = context[normed_];
  if (context.batch.token_of_row.empty()) return normed.slice_rows(rows.first, rows.count);
  const Tensor room = logits(context, context.shape.logit_tokens);
  const Tensor x = Tensor::matrix(room.data + room.extent_bytes(), normed.dtype, rows.count, normed.columns);
  context.launch(pick_rows(normed, context.batch.token_of_row.slice_columns(rows.first, rows.count), x));
  return x;
}

void Head::take_logits(const UnitContext& context, ConstTensor x, Tensor logits) const {
  context.launch(ops::Linear{.x = x, .weight = context.groups[0].weight(table_.view), .y = logits});
  if (table_.trained) {
    for (const auto& [ids, first_row] : table_.trained->runs) {
      context.launch(
          ops::Linear{.x = x,
                      .weight = context.weight(table_.trained->view).slice_rows(first_row, ids.count),
                      .y = columns_of(ids, logits, table_)});
    }
  }
  if (cap_ > 0) context.launch(ops::SoftCap{cap_, logits});
}

void Head::take_gradients(const UnitContext& context, ConstTensor x, Tensor d_logits, Tensor dx,
                          bool is_first_chunk) const {
  bool accumulate = false;
  if (const std::optional<TrainedRows>& trained = table_.trained) {
    const BoundGroup& rows = context.group_of(trained->view);
    for (const auto& [ids, first_row] : trained->runs) {
      const Tensor dy = columns_of(ids, d_logits, table_);
      context.launch(
          ops::LinearBackwardInput{.dy = dy,
                                   .weight = rows.weight(trained->view).slice_rows(first_row, ids.count),
                                   .dx = dx,
                                   .accumulate = std::exchange(accumulate, true)});
      context.launch(
          ops::LinearBackwardWeights{.dy = dy,
                                     .x = x,
                                     .dweight = rows.gradient(trained->view).slice_rows(first_row, ids.count),
                                     .accumulate = rows.accumulate || !is_first_chunk});
      context.launch(ops::Scale{.factor = 0, .y = dy});  // the frozen rows did not give these logits
    }
  }
  const BoundGroup& group = context.groups[0];
  context.launch(ops::LinearBackwardInput{
      .dy = d_logits, .weight = group.weight(table_.view), .dx = dx, .accumulate = accumulate});
  if (table_.view.frozen()) return;
  context.launch(ops::LinearBackwardWeights{.dy = d_logits,
                                            .x = x,
                                            .dweight = group.gradient(table_.view),
                                            .accumulate = group.accumulate || !is_first_chunk});
}

void Head::score(const UnitContext& context, Tensor d_normed) const {
  const int64_t rows = context.batch.scored_rows();
  const Tensor losses = Tensor::vector(context[losses_].data, DType::f32, rows);
  const bool backward = !d_normed.empty(), compacted = !context.batch.row_of_token.empty();
  // Compacted gradients overwrite `normed_`. No row comes after its token, so later chunks still find theirs.
  const Tensor d_rows = compacted ? context[normed_].slice_rows(0, rows) : d_normed;

  for (int64_t first = 0; first < rows; first += context.shape.logit_tokens) {
    const int64_t count = std::min(context.shape.logit_tokens, rows - first);
    const ConstTensor x = input_of(context, {first, count});
    const Tensor chunk = logits(context, count);  // the logits, then their gradient
    take_logits(context, x, chunk);
    take_losses(context, {.logits = chunk,
                          .targets = context.batch.targets.slice_columns(first, count),
                          .classes = classes_,
                          .losses = losses.slice_columns(first, count),
                          .backward = backward,
                          .weights = context.batch.weights.slice_columns(first, count),
                          .cap = cap_,
                          .z_loss = context.z_loss});
    if (backward) take_gradients(context, x, chunk, d_rows.slice_rows(first, count), first == 0);
  }
  if (backward && compacted) context.launch(pick_rows(d_rows, context.batch.row_of_token, d_normed));
  context.launch(ops::Sum{.x = losses, .total = context.loss, .accumulate = context.accumulate_loss});
}

void Head::take_losses(const UnitContext& context, const ops::CrossEntropy& chunk) const {
  if (!table_.held) return context.launch(chunk);
  const int64_t tokens = chunk.logits.rows;
  const Tensor all = Tensor::matrix(context[normalisers_].data, DType::f32, context.share.degree * tokens, 2);
  const Tensor own = all.slice_rows(context.share.index * tokens, tokens);
  context.launch(ops::SoftmaxPart{.logits = chunk.logits, .classes = table_.held->count, .normalisers = own});
  tensor_parallel::gather(context, own, all);
  context.launch(ops::CrossEntropyPart{.logits = chunk.logits,
                                       .targets = chunk.targets,
                                       .classes = *table_.held,
                                       .normalisers = all,
                                       .losses = chunk.losses,
                                       .backward = chunk.backward,
                                       .weights = chunk.weights,
                                       .cap = chunk.cap,
                                       .z_loss = chunk.z_loss});
}

void Head::predict(const UnitContext& context) const {
  const Tensor row = logits(context, 1);
  take_logits(context, context[normed_].slice_rows(context.batch.real_tokens - 1, 1), row);
  context.launch(ops::Convert{.x = row.slice_columns(0, classes_), .y = context.last_logits});
}

}  // namespace strata::models
