#include "models/layers/linear.h"

#include <numeric>

namespace strata {

Linear::Linear(const LinearSpec& spec, int64_t inputs, const std::vector<int64_t>& outputs,
               ParameterGroup& group) {
  const int64_t all = std::accumulate(outputs.begin(), outputs.end(), int64_t{0});
  std::vector<Parameter> weights, biases;
  for (size_t i = 0; i < spec.names.size(); ++i) {
    const int64_t rows = spec.names.size() == 1 ? all : outputs.at(i);
    weights.push_back(
        {spec.names[i] + ".weight", {rows, inputs}, {.deviation = spec.deviation}, spec.stored_transposed});
    biases.push_back({spec.names[i] + ".bias", {rows}});
  }
  weight_ = group.declare(weights);
  if (spec.bias) bias_ = group.declare(biases);
}

void Linear::forward(const UnitContext& context, ConstTensor x, Tensor y, ConstTensor residual) const {
  const BoundGroup& group = context.groups[0];
  context.launch(ops::Linear{
      .x = x, .weight = group.weight(weight_), .bias = group.weight(bias_), .residual = residual, .y = y});
}

void Linear::forward_into(const UnitContext& context, ConstTensor x, Tensor y, const Op& activation) const {
  const BoundGroup& group = context.groups[0];
  context.stream->launch_pair(
      ops::Linear{.x = x, .weight = group.weight(weight_), .bias = group.weight(bias_), .y = y}, activation);
}

void Linear::backward_into(const UnitContext& context, ConstTensor dy, Tensor dx,
                           const Op& activation) const {
  context.stream->launch_pair(ops::LinearBackwardInput{dy, context.groups[0].weight(weight_), dx},
                              activation);
}

void Linear::backward_input(const UnitContext& context, ConstTensor dy, Tensor dx) const {
  context.launch(ops::LinearBackwardInput{.dy = dy, .weight = context.groups[0].weight(weight_), .dx = dx});
}

void Linear::backward_weights(const UnitContext& context, ConstTensor x, ConstTensor dy) const {
  const BoundGroup& group = context.groups[0];
  context.launch(ops::LinearBackwardWeights{.dy = dy,
                                            .x = x,
                                            .dweight = group.gradient(weight_),
                                            .dbias = group.gradient(bias_),
                                            .accumulate = group.accumulate});
}

}  // namespace strata
