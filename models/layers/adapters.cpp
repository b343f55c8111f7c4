#include "models/layers/adapters.h"

#include <cmath>

#include "models/layers/tensor_parallel.h"

namespace strata::models {
namespace {

template <typename View>
View part(const View& matrix, Range columns) {
  return matrix.slice_columns(columns.first, columns.count);
}

}  // namespace

Adapters::Adapters(const std::vector<Section>& sections, int64_t inputs, Range columns, UnitGroups& groups,
                   ActivationLayout& layout)
    : columns_(columns) {
  std::vector<Piece> downs;
  for (const Section& section : sections) {
    if (!groups.tuning().adapts(section.module)) continue;
    const int64_t rank = groups.tuning().lora->rank;
    // A has the variance of PEFT's uniform values. B starts at zero, so the model starts unchanged.
    const Parameter a = {.name = section.module + std::string(kLoraA),
                         .shape = {rank, inputs},
                         .initializer = {.deviation = 1 / std::sqrt(3 * static_cast<float>(inputs))},
                         .is_adapter = true};
    const Parameter b = {
        .name = section.module + std::string(kLoraB), .shape = {section.outputs, rank}, .is_adapter = true};
    const bool follows = !downs.empty() && downs.back().parameter.name == a.name;
    if (!follows) downs.push_back(Piece::of_columns(a, layout.share().of(inputs), columns.count));
    ups_.push_back({groups.declare(kMatrices, {Piece::of_rows(b, section.rows, section.columns.count)}),
                    {(std::ssize(downs) - 1) * rank, rank},
                    section.columns,
                    follows});
  }
  if (empty()) return;
  scale_ = groups.tuning().lora->scale();
  down_ = groups.declare(kMatrices, downs);
  narrow_ = layout.declare(Region::kept, down_.rows);
  d_narrow_ = layout.declare(Region::pending, down_.rows);
  pending_narrow_ = layout.declare(Region::pending, down_.rows);
}

double Adapters::flops_per_token() const {
  int64_t elements = down_.rows * down_.columns;
  for (const Up& up : ups_) elements += up.matrix.rows * up.matrix.columns;
  return 2.0 * static_cast<double>(elements);
}

void Adapters::complete(const UnitContext& context, Tensor narrow) const {
  tensor_parallel::sum(context, narrow, narrow);
  context.launch(ops::Scale{.factor = scale_, .y = narrow});
}

void Adapters::forward(const UnitContext& context, ConstTensor x, Tensor y) const {
  if (empty()) return;
  const Tensor narrow = context[narrow_];
  context.launch(ops::Linear{.x = part(x, columns_), .weight = context.weight(down_), .y = narrow});
  complete(context, narrow);
  if (y.empty()) return;
  for (const Up& up : ups_) {
    const Tensor own = part(y, up.columns);
    context.launch(ops::Linear{
        .x = part(narrow, up.narrow), .weight = context.weight(up.matrix), .residual = own, .y = own});
  }
}

void Adapters::backward_input(const UnitContext& context, ConstTensor dy, Tensor dx) const {
  if (empty()) return;
  const Tensor d_narrow = context[d_narrow_];
  context.launch(ops::Convert{.x = context[narrow_], .y = context[pending_narrow_]});
  for (const Up& up : ups_) {
    context.launch(ops::LinearBackwardInput{.dy = part(dy, up.columns),
                                            .weight = context.weight(up.matrix),
                                            .dx = part(d_narrow, up.narrow),
                                            .accumulate = up.follows});
  }
  complete(context, d_narrow);
  context.launch(ops::LinearBackwardInput{
      .dy = d_narrow, .weight = context.weight(down_), .dx = part(dx, columns_), .accumulate = true});
}

void Adapters::backward_weights(const UnitContext& context, ConstTensor x, ConstTensor dy) const {
  if (empty()) return;
  const auto take = [&](const ParameterView& view, ConstTensor gradient, ConstTensor input) {
    context.launch(ops::LinearBackwardWeights{.dy = gradient,
                                              .x = input,
                                              .dweight = context.gradient(view),
                                              .accumulate = context.accumulates(view)});
  };
  take(down_, context[d_narrow_], part(x, columns_));
  for (const Up& up : ups_) take(up.matrix, part(dy, up.columns), part(context[pending_narrow_], up.narrow));
}

}  // namespace strata::models
