#include "models/layers/adapters.h"

#include <cmath>
#include <utility>

#include "models/layers/tensor_parallel.h"

namespace strata::models {

Parameter lora_a_of(const std::string& module, int64_t rank, int64_t inputs) {
  return {.name = module + std::string(kLoraA),
          .shape = {rank, inputs},
          .initializer = {.deviation = 1 / std::sqrt(3 * static_cast<float>(inputs))},
          .is_adapter = true};
}

Parameter lora_b_of(const std::string& module, int64_t rank, int64_t outputs) {
  return {.name = module + std::string(kLoraB), .shape = {outputs, rank}, .is_adapter = true};
}

Adapters::Adapters(const std::vector<Section>& sections, int64_t inputs, Range columns, UnitGroups& groups,
                   ActivationLayout& layout) {
  std::vector<Piece> downs, pieces;  // the second are those of one B
  for (size_t i = 0; i < sections.size(); ++i) {
    const Section& section = sections[i];
    if (!groups.tuning().adapts(section.module)) continue;
    const int64_t rank = groups.tuning().lora->rank;
    pieces.push_back(Piece::of_rows(lora_b_of(section.module, rank, section.outputs), section.rows,
                                    section.columns.count));
    if (i + 1 < sections.size() && sections[i + 1].module == section.module) continue;

    const ParameterView up = groups.declare(kMatrices, std::exchange(pieces, {}));
    ups_.push_back({up, {section.columns.end() - up.rows, up.rows}, {std::ssize(downs) * rank, rank}});
    downs.push_back(
        Piece::of_columns(lora_a_of(section.module, rank, inputs), layout.share().of(inputs), columns.count));
  }
  if (empty()) return;
  STRATA_CHECK(std::ssize(ups_) <= ops::LoraMatrices::kMost);
  scale_ = groups.tuning().lora->scale();
  const ParameterView down = groups.declare(kMatrices, downs);
  down_ = {down, columns, {0, down.rows}};
  narrow_ = layout.declare(Region::kept, down.rows);
  d_narrow_ = layout.declare(Region::pending, down.rows);
  pending_narrow_ = layout.declare(Region::pending, down.rows);
}

double Adapters::flops_per_token() const {
  int64_t elements = down_.view.rows * down_.view.columns;
  for (const Matrix& up : ups_) elements += up.view.rows * up.view.columns;
  return 2.0 * static_cast<double>(elements);
}

ops::LoraMatrices Adapters::bind(const UnitContext& context, std::span<const Matrix> matrices,
                                 bool backward) {
  ops::LoraMatrices bound = {.backward = backward};
  for (const auto& [view, wide, narrow] : matrices)
    bound.places[bound.count++] = {context.weight(view), wide, narrow};
  return bound;
}

Adapters::Products Adapters::forward_products(const UnitContext& context, ConstTensor x, Tensor y) const {
  return {
      {.x = x, .matrices = bind(context, {&down_, 1}, false), .scale = scale_, .narrow = context[narrow_]},
      {.narrow = context[narrow_], .matrices = bind(context, ups_, false), .y = y}};
}

Adapters::Products Adapters::backward_products(const UnitContext& context, ConstTensor dy, Tensor dx) const {
  return {{.x = dy,
           .matrices = bind(context, ups_, true),
           .scale = scale_,
           .narrow = context[d_narrow_],
           .copy = {.x = context[narrow_], .y = context[pending_narrow_]}},
          {.narrow = context[d_narrow_], .matrices = bind(context, {&down_, 1}, true), .y = dx}};
}

// Those of modules without an adapter, and those that other tensor-parallel ranks adapt.
void Adapters::Products::zero_other_columns(const UnitContext& context) const {
  int64_t adapted = 0;
  for (const ops::LoraMatrices::Matrix& matrix : expand.matrices.all()) adapted += matrix.wide.count;
  if (!expand.y.empty() && adapted < expand.y.columns) context.launch(ops::Zero{expand.y});
}

void Adapters::Products::begin(const UnitContext& context) const {
  zero_other_columns(context);
  context.launch(shrink);
  tensor_parallel::sum(context, shrink.narrow, shrink.narrow);
}

void Adapters::Products::launch(const UnitContext& context) const {
  if (expand.y.empty()) return begin(context);
  if (context.share.degree == 1) {
    zero_other_columns(context);
    return context.stream->launch_pair(shrink, expand);
  }
  begin(context);
  context.launch(expand);
}

void Adapters::forward(const UnitContext& context, ConstTensor x, Tensor y) const {
  if (!empty()) forward_products(context, x, y).launch(context);
}

void Adapters::backward_input(const UnitContext& context, ConstTensor dy, Tensor dx) const {
  if (!empty()) backward_products(context, dy, dx).launch(context);
}

ops::LoraExpand Adapters::begin_forward(const UnitContext& context, ConstTensor x, Tensor y) const {
  const Products products = forward_products(context, x, y);
  products.begin(context);
  return products.expand;
}

ops::LoraExpand Adapters::begin_backward_input(const UnitContext& context, ConstTensor dy, Tensor dx) const {
  const Products products = backward_products(context, dy, dx);
  products.begin(context);
  return products.expand;
}

void Adapters::backward_weights(const UnitContext& context, ConstTensor x, ConstTensor dy) const {
  if (empty()) return;
  const auto take = [&](const ParameterView& view, ConstTensor gradient, ConstTensor input) {
    context.launch(ops::LinearBackwardWeights{.dy = gradient,
                                              .x = input,
                                              .dweight = context.gradient(view),
                                              .accumulate = context.accumulates(view)});
  };
  take(down_.view, context[d_narrow_], x.slice_columns(down_.wide));
  for (const Matrix& up : ups_)
    take(up.view, dy.slice_columns(up.wide), context[pending_narrow_].slice_columns(up.narrow));
}

}  // namespace strata::models
