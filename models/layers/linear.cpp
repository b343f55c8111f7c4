#include "models/layers/linear.h"

#include <numeric>

namespace strata {
namespace {

Parameter weight_of(const LinearSpec& spec, size_t module, int64_t outputs, int64_t inputs) {
  return {spec.names[module] + ".weight",
          {outputs, inputs},
          {.deviation = spec.deviation},
          spec.stored_transposed};
}

Parameter bias_of(const LinearSpec& spec, size_t module, int64_t outputs) {
  return {spec.names[module] + ".bias", {outputs}};
}

}  // namespace

Linear Linear::split_by_outputs(const LinearSpec& spec, int64_t inputs, const std::vector<int64_t>& outputs,
                                const TensorShare& share, ParameterGroup& group) {
  const bool joined = spec.names.size() == 1;
  const int64_t all = std::accumulate(outputs.begin(), outputs.end(), int64_t{0});
  std::vector<Piece> weights, biases;
  int64_t before = 0;  // in a joined module
  for (size_t i = 0; i < outputs.size(); ++i) {
    const size_t module = joined ? 0 : i;
    const int64_t rows = joined ? all : outputs[i], room = share.room_for(outputs[i]);
    const Range own = share.of(outputs[i]).from(-before);
    weights.push_back(Piece::of_rows(weight_of(spec, module, rows, inputs), own, room));
    biases.push_back(Piece::of_rows(bias_of(spec, module, rows), own, room));
    if (joined) before += outputs[i];
  }
  Linear linear;
  linear.weight_ = group.declare(weights);
  if (spec.bias) linear.bias_ = group.declare(biases);
  return linear;
}

Linear Linear::split_by_inputs(const LinearSpec& spec, int64_t inputs, int64_t outputs,
                               const TensorShare& share, ParameterGroup& group) {
  Linear linear;
  linear.weight_ = group.declare(
      {Piece::of_columns(weight_of(spec, 0, outputs, inputs), share.of(inputs), share.room_for(inputs))});
  if (!spec.bias) return linear;
  const bool has_bias = share.index == 0;
  const Slot bias =
      group.declare({Piece::of_rows(bias_of(spec, 0, outputs), {0, has_bias ? outputs : 0}, outputs)});
  if (has_bias) linear.bias_ = bias;
  return linear;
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
