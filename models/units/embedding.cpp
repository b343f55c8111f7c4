#include "models/units/embedding.h"

#include <algorithm>
#include <utility>

#include "models/layers/tensor_parallel.h"

namespace strata::models {
namespace {

void look_up(const UnitContext& context, const BoundGroup& group, const Table& table, ConstTensor ids,
             Tensor y, bool accumulate) {
  context.launch(ops::Embedding{
      .ids = ids, .table = group.weight(table.view), .y = y, .accumulate = accumulate, .held = table.held});
}

void add_rows(const UnitContext& context, const BoundGroup& group, const Table& table, ConstTensor ids,
              ConstTensor dy, int32_t skipped_id) {
  if (table.view.frozen()) return;
  if (!group.accumulate) context.launch(ops::Zero{group.gradients});
  context.launch(ops::EmbeddingBackward{.ids = ids,
                                        .dy = dy,
                                        .dtable = group.gradient(table.view),
                                        .skipped_id = skipped_id,
                                        .held = table.held});
}

// Each id is in a trained run or between two, so exactly one kernel gives it a row.
void look_up_trained(const UnitContext& context, const Table& table, const TrainedRows& trained, Tensor y) {
  const ConstTensor frozen = context.groups[0].weight(table.view);
  const Range held = table.held.value_or(Range{0, frozen.rows});
  bool accumulate = false;
  const auto add = [&](ConstTensor rows, int64_t first_row, Range ids) {
    if (ids.empty()) return;
    context.launch(ops::Embedding{.ids = context.batch.ids,
                                  .table = rows.slice_rows(first_row, ids.count),
                                  .y = y,
                                  .accumulate = std::exchange(accumulate, true),
                                  .held = ids});
  };
  int64_t next = held.first;
  for (const auto& [ids, first_row] : trained.runs) {
    add(frozen, next - held.first, {next, ids.first - next});
    add(context.weight(trained.view), first_row, ids);
    next = ids.end();
  }
  add(frozen, next - held.first, {next, held.end() - next});
}

void add_trained_rows(const UnitContext& context, const TrainedRows& trained, ConstTensor dy,
                      int32_t skipped_id) {
  const BoundGroup& group = context.group_of(trained.view);
  if (!group.accumulate) context.launch(ops::Zero{group.gradients});
  for (const auto& [ids, first_row] : trained.runs) {
    context.launch(
        ops::EmbeddingBackward{.ids = context.batch.ids,
                               .dy = dy,
                               .dtable = group.gradient(trained.view).slice_rows(first_row, ids.count),
                               .skipped_id = skipped_id,
                               .held = ids});
  }
}

TrainedRows declare_trained_rows(const std::string& module, int64_t entries, Model& model) {
  const std::vector<int32_t>& tokens = model.tuning.lora.value().tokens.at(module);
  const Parameter parameter = {.name = module + std::string(kTokenRows),
                               .shape = {std::ssize(tokens), model.width},
                               .is_adapter = true};
  int64_t room = 0;  // the same on every rank
  for (int index = 0; index < model.share.degree; ++index)
    room = std::max(room, places_of(part_of(entries, model.share.degree, index), tokens).count);
  const Range own = places_of(model.share.of(entries), tokens);

  TrainedRows trained = {.group = model.add_group(ParameterGroup(kMatrices))};
  trained.view = model.groups[trained.group].declare({Piece::of_rows(parameter, own, room)});
  for (int64_t row = 0; row < own.count; ++row) {
    const int32_t id = tokens[own.first + row];
    if (trained.runs.empty() || trained.runs.back().ids.end() != id) trained.runs.push_back({{id, 0}, row});
    ++trained.runs.back().ids.count;
  }
  return trained;
}

}  // namespace

Table Table::declare(const std::string& module, int64_t entries, float deviation, Model& model) {
  const std::string name = module + ".weight";
  const Parameter parameter = {name, {entries, model.width}, {.deviation = deviation}};
  const Piece piece = Piece::of_rows(parameter, model.share.of(entries), model.share.room_for(entries));
  Table table = {.group = model.add_group(ParameterGroup(kMatrices.frozen_if(model.tuning.freezes(name))))};
  table.view = model.groups[table.group].declare({piece}, /*row_multiple=*/128);
  if (model.share.degree > 1) table.held = piece.rows;
  if (model.tuning.lora && model.tuning.lora->tokens.contains(module))
    table.trained = declare_trained_rows(module, entries, model);
  return table;
}

Embedding::Embedding(const EmbeddingSpec& spec, const Model& model)
    : spec_(spec),
      layout_(model.share),
      whole_(layout_.declare(Region::workspace,
                             model.share.splits_sequence || spec.scale != 1 ? model.width : 0)) {}

UnitCost Embedding::cost(const BatchShape& shape) const {
  UnitCost cost = {.name = "embedding",
                   .groups = {spec_.tokens.group},
                   .output_bytes = layout_.share().held_tokens(shape.tokens) * spec_.tokens.view.columns *
                                   size_of(shape.dtype),
                   .workspace_bytes = layout_.bytes(Region::workspace, shape.tokens, shape.dtype),
                   .output_columns = spec_.tokens.view.columns};
  if (spec_.positions) cost.groups.push_back(spec_.positions->group);
  if (spec_.tokens.trained) cost.groups.push_back(spec_.tokens.trained->group);
  return cost;
}

void Embedding::forward(const UnitContext& context) const {
  const Tensor partial = tensor_parallel::whole_of(context, context.output, context[whole_]);
  if (spec_.tokens.trained && !spec_.tokens.trained->runs.empty()) {
    look_up_trained(context, spec_.tokens, *spec_.tokens.trained, partial);
  } else {
    look_up(context, context.groups[0], spec_.tokens, context.batch.ids, partial, false);
  }
  if (spec_.scale != 1) context.launch(ops::Scale{rounded_to(partial.dtype, spec_.scale), partial});
  if (spec_.positions)
    look_up(context, context.groups[1], *spec_.positions, context.batch.positions, partial, true);
  tensor_parallel::sum(context, partial, context.output);
}

void Embedding::backward_weights(const UnitContext& context) const {
  if (context.share.splits_sequence) tensor_parallel::gather(context, context.d_output, context[whole_]);
  ConstTensor dy = tensor_parallel::whole_of(context, context.d_output, context[whole_]);
  if (spec_.positions)
    add_rows(context, context.groups[1], *spec_.positions, context.batch.positions, dy, -1);
  if (spec_.scale != 1) {
    if (dy.data != context[whole_].data) context.launch(ops::Convert{.x = dy, .y = context[whole_]});
    context.launch(ops::Scale{rounded_to(dy.dtype, spec_.scale), context[whole_]});
    dy = context[whole_];
  }
  add_rows(context, context.groups[0], spec_.tokens, context.batch.ids, dy, spec_.padding_id);
  if (spec_.tokens.trained) add_trained_rows(context, *spec_.tokens.trained, dy, spec_.padding_id);
}

}  // namespace strata::models
