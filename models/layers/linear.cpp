#include "models/layers/linear.h"

#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>

namespace strata::models {
namespace {

Parameter weight_of(const LinearSpec& spec, size_t module, int64_t outputs, int64_t inputs,
                    const Tuning& tuning) {
  return {.name = spec.names[module] + ".weight",
          .shape = {outputs, inputs},
          .initializer = {.deviation = static_cast<float>(spec.deviation)},
          .stored_transposed = spec.stored_transposed,
          .quantization = tuning.quantization_of(spec.names[module])};
}

Parameter bias_of(const LinearSpec& spec, size_t module, int64_t outputs) {
  return {spec.names[module] + ".bias", {outputs}};
}

// Where the rank's part of `total` values lies among them all.
Range own_part(int64_t total, const TensorShare& share) {
  return {share.of(total).first, share.room_for(total)};
}

}  // namespace

void Linear::add_sections(size_t module, const std::vector<int64_t>& sections, const TensorShare& share,
                          std::vector<Rows>& rows) {
  const int64_t all = std::accumulate(sections.begin(), sections.end(), int64_t{0});
  for (int64_t before = 0; const int64_t section : sections) {
    rows.push_back({module, all, share.of(section).from(-before), share.room_for(section)});
    before += section;
  }
}

Linear Linear::of_rows(const LinearSpec& spec, int64_t inputs, const std::vector<Rows>& rows,
                       UnitGroups& groups, ActivationLayout& layout) {
  const auto frozen_parts = [&](size_t module) {
    return std::tuple(groups.tuning().freezes(spec.names[module] + ".weight"),
                      groups.tuning().quantization_of(spec.names[module]),
                      spec.bias && groups.tuning().freezes(spec.names[module] + ".bias"));
  };

  Linear linear;
  std::vector<Piece> weights, biases;
  std::vector<Adapters::Section> sections;
  int64_t column = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    const auto& [module, outputs, own, room] = rows[i];
    weights.push_back(Piece::of_rows(weight_of(spec, module, outputs, inputs, groups.tuning()), own, room));
    biases.push_back(Piece::of_rows(bias_of(spec, module, outputs), own, room));
    sections.push_back({spec.names[module], outputs, own, {column, room}});
    column += room;
    if (i + 1 < rows.size() && frozen_parts(module) == frozen_parts(rows[i + 1].module)) continue;

    Stack& stack = linear.stacks_.emplace_back();
    stack.weight = groups.declare(kMatrices, std::exchange(weights, {}));
    if (spec.bias) stack.bias = groups.declare(kMatrices, std::exchange(biases, {}));
    stack.columns = {column - stack.weight.rows, stack.weight.rows};
  }
  linear.adapters_ = Adapters(sections, inputs, own_part(inputs, layout.share()), groups, layout);
  linear.allow_fp8(layout);
  return linear;
}

void Linear::allow_fp8(ActivationLayout& layout) {
  const auto fits = [](const Stack& stack) {
    return stack.weight.rows % kFp8Multiple == 0 && !stack.weight.spec.is_quantized();
  };
  if (inputs() % kFp8Multiple != 0 || !std::ranges::all_of(stacks_, fits)) return;
  for (Stack& stack : stacks_)
    stack.products = Fp8Products(inputs(), stack.weight.rows, !stack.weight.frozen(), layout);
}

Linear Linear::split_by_outputs(const LinearSpec& spec, int64_t inputs, const std::vector<int64_t>& outputs,
                                UnitGroups& groups, ActivationLayout& layout) {
  std::vector<Rows> rows;
  if (spec.names.size() == 1) {
    add_sections(0, outputs, layout.share(), rows);
  } else {
    for (size_t module = 0; module < outputs.size(); ++module)
      add_sections(module, {outputs[module]}, layout.share(), rows);
  }
  return of_rows(spec, inputs, rows, groups, layout);
}

Linear Linear::split_by_inputs(const LinearSpec& spec, int64_t inputs, int64_t outputs, UnitGroups& groups,
                               ActivationLayout& layout) {
  const TensorShare& share = layout.share();
  Linear linear;
  Stack& stack = linear.stacks_.emplace_back(Stack{.columns = {0, outputs}});
  stack.weight =
      groups.declare(kMatrices, {Piece::of_columns(weight_of(spec, 0, outputs, inputs, groups.tuning()),
                                                   share.of(inputs), share.room_for(inputs))});
  linear.adapters_ = Adapters({{spec.names[0], outputs, share.of(outputs), own_part(outputs, share)}}, inputs,
                              {0, share.room_for(inputs)}, groups, layout);
  linear.allow_fp8(layout);
  if (!spec.bias) return linear;
  const bool has_bias = share.index == 0;
  const ParameterView bias = groups.declare(
      kMatrices, {Piece::of_rows(bias_of(spec, 0, outputs), {0, has_bias ? outputs : 0}, outputs)});
  if (has_bias) stack.bias = bias;
  return linear;
}

double Linear::flops_per_token() const {
  return 2.0 * static_cast<double>(inputs() * outputs()) + adapters_.flops_per_token();
}

// The adapters' term is the product's addend, so that it meets the fp32 sums before they are rounded. Added
// to a bf16 result or residual, a term under half an ulp would be lost in every element.
void Linear::forward(const UnitContext& context, ConstTensor x, Tensor y, ConstTensor residual) const {
  adapters_.forward(context, x, y);
  const ConstTensor addend = adapters_.empty() ? residual : y;
  for (const Stack& stack : stacks_) {
    stack.products.launch(context, ops::Linear{.x = x,
                                               .weight = context.weight(stack.weight),
                                               .bias = context.weight(stack.bias),
                                               .residual = stack.of(addend),
                                               .y = stack.of(y),
                                               .quantized = context.quantized(stack.weight)});
  }
  if (!adapters_.empty() && !residual.empty() && !y.empty()) context.launch(ops::Add{.x = residual, .y = y});
}

bool Linear::pairs_with_activation(const UnitContext& context) const {
  return stacks_.size() == 1 && !takes_fp8(context) &&
         (adapters_.empty() || context.stream->fuses_adapted_pairs());
}

void Linear::forward_into(const UnitContext& context, ConstTensor x, Tensor y, const Op& activation) const {
  if (!pairs_with_activation(context)) {
    forward(context, x, y);
    return context.launch(activation);
  }
  const Stack& stack = stacks_.front();
  const ops::Linear product = {.x = x,
                               .weight = context.weight(stack.weight),
                               .bias = context.weight(stack.bias),
                               .y = y,
                               .quantized = context.quantized(stack.weight)};
  if (adapters_.empty()) return context.stream->launch_pair(product, activation);
  context.stream->launch_adapted_pair(product, adapters_.begin_forward(context, x, y), activation);
}

void Linear::backward_into(const UnitContext& context, ConstTensor dy, Tensor dx,
                           const Op& activation) const {
  if (!pairs_with_activation(context)) {
    backward_input(context, dy, dx);
    return context.launch(activation);
  }
  const ParameterView& weight = stacks_.front().weight;
  const ops::LinearBackwardInput product = {
      .dy = dy, .weight = context.weight(weight), .dx = dx, .quantized = context.quantized(weight)};
  if (adapters_.empty()) return context.stream->launch_pair(product, activation);
  context.stream->launch_adapted_pair(product, adapters_.begin_backward_input(context, dy, dx), activation);
}

void Linear::backward_input(const UnitContext& context, ConstTensor dy, Tensor dx) const {
  adapters_.backward_input(context, dy, dx);
  for (const Stack& stack : stacks_) {
    stack.products.launch(
        context, ops::LinearBackwardInput{.dy = stack.of(dy),
                                          .weight = context.weight(stack.weight),
                                          .dx = dx,
                                          .accumulate = !adapters_.empty() || stack.columns.first > 0,
                                          .quantized = context.quantized(stack.weight)});
  }
}

std::optional<ops::Linear> Linear::as_product(const UnitContext& context, ConstTensor x, Tensor y) const {
  if (stacks_.size() > 1 || !adapters_.empty() || takes_fp8(context)) return {};
  const Stack& stack = stacks_.front();
  if (stack.weight.spec.is_quantized()) return {};  // its rows cannot be cut
  return ops::Linear{
      .x = x, .weight = context.weight(stack.weight), .bias = context.weight(stack.bias), .y = y};
}

void Linear::backward_weights(const UnitContext& context, ConstTensor x, ConstTensor dy) const {
  for (const Stack& stack : stacks_) {
    if (stack.weight.frozen()) continue;
    stack.products.launch(context,
                          ops::LinearBackwardWeights{.dy = stack.of(dy),
                                                     .x = x,
                                                     .dweight = context.gradient(stack.weight),
                                                     .dbias = context.gradient(stack.bias),
                                                     .accumulate = context.accumulates(stack.weight)});
  }
  adapters_.backward_weights(context, x, dy);
}

}  // namespace strata::models
