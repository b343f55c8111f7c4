#include "models/layers/expert_linear.h"

#include <fmt/format.h>

#include <algorithm>

#include "models/layers/adapters.h"

namespace strata::models {
namespace {

// That tensor of each expert of the piece, one after another. The name of `like` is what follows their
// numbers.
ParameterView declare_stack(const ExpertsSpec& spec, Parameter like, const HeldExperts& held, int piece,
                            UnitGroups& groups) {
  const std::string rest = like.name;
  const int64_t rows = like.shape[0];
  const Range places = held.places_of(piece);
  like.usage = static_cast<double>(spec.router.chosen) / static_cast<double>(spec.count);
  std::vector<Piece> stack;
  for (int64_t place = places.first; place < places.end() || stack.empty(); ++place) {
    const bool is_filled = place < std::min(places.end(), std::ssize(held.numbers));
    like.name = fmt::format("{}.{}.{}", spec.name, is_filled ? held.numbers[place] : 0, rest);
    stack.push_back(Piece::of_rows(like, {0, is_filled ? rows : 0}, places.empty() ? 0 : rows));
  }
  ParameterView view = groups.declare(experts_of_piece(piece), std::move(stack));

  int64_t size = like.elements();
  if (like.quantization) {
    size = like.matrices * ParameterGroup::words_of(Piece::whole(like).records().front());
    view.parts.count = like.matrices;  // the same for each expert
  }
  std::vector<int64_t> elements = held.rooms;
  for (int64_t& each : elements) each = part_of(each, held.pieces, piece).count * size;
  groups.add_replica_elements(view, elements);
  return view;
}

}  // namespace

ExpertLinear::ExpertLinear(const ExpertsSpec& spec, const std::string& module, int64_t outputs,
                           int64_t inputs, const HeldExperts& held, UnitGroups& groups)
    : outputs_(outputs), inputs_(inputs), pieces_(held.pieces) {
  if (groups.tuning().adapts(spec.name + "." + module)) {
    rank_ = groups.tuning().lora->rank *
            (groups.tuning().lora->doubles_gate_up && module == "gate_up_proj" ? 2 : 1);
    scale_ = groups.tuning().lora->scale();
  }
  for (int piece = 0; piece < held.pieces; ++piece) {
    const auto declare = [&](const Parameter& like) {
      return declare_stack(spec, like, held, piece, groups);
    };
    Views& views = pieces_[piece];
    views.weight = declare({.name = module + ".weight",
                            .shape = {outputs, inputs},
                            .initializer = {.deviation = static_cast<float>(spec.deviation)},
                            .matrices = module == "gate_up_proj" ? 2 : 1,
                            .quantization = groups.tuning().quantization_of(spec.name + "." + module)});
    if (spec.bias) views.bias = declare({module + ".bias", {outputs}});
    if (rank_ == 0) continue;
    views.lora_a = declare(lora_a_of(module, rank_, inputs));
    views.lora_b = declare(lora_b_of(module, rank_, outputs));
  }
}

double ExpertLinear::frozen_flops_per_row() const {
  return pieces_.front().weight.frozen() ? 2.0 * static_cast<double>(outputs_ * inputs_) : 0;
}

void ExpertLinear::shrink(const Round& round, Operand x) const {
  round.stream.launch(ops::GroupedLinear{.rows = round.rows,
                                         .x = x.matrix,
                                         .gathers = x.gathers,
                                         .weight = round.context.weight(pieces_[round.context.piece].lora_a),
                                         .scale = scale_,
                                         .y = to_rank(round.narrow)});
}

// As in Linear, the adapters' term comes first, so that it meets the fp32 sums before they are rounded.
ops::GroupedLinear ExpertLinear::forward(const Round& round, Operand x, Tensor y) const {
  const UnitContext& context = round.context;
  const Views& views = pieces_[context.piece];
  if (rank_ > 0) {
    shrink(round, x);
    round.stream.launch(ops::GroupedLinear{
        .rows = round.rows, .x = to_rank(round.narrow), .weight = context.weight(views.lora_b), .y = y});
  }
  return {.rows = round.rows,
          .x = x.matrix,
          .gathers = x.gathers,
          .weight = context.weight(views.weight),
          .bias = context.weight(views.bias),
          .y = y,
          .accumulate = rank_ > 0,
          .quantized = context.quantized(views.weight)};
}

ops::GroupedLinear ExpertLinear::backward_input(const Round& round, Operand dy, Tensor dx) const {
  const Views& views = pieces_[round.context.piece];
  const auto product = [&](Operand from, const ParameterView& matrix, Tensor to, float scale,
                           bool accumulate) {
    return ops::GroupedLinear{.rows = round.rows,
                              .x = from.matrix,
                              .gathers = from.gathers,
                              .weight = round.context.weight(matrix),
                              .backward = true,
                              .scale = scale,
                              .y = to,
                              .accumulate = accumulate,
                              .quantized = round.context.quantized(matrix)};
  };
  if (rank_ > 0) {
    round.stream.launch(product(dy, views.lora_b, to_rank(round.d_narrow), scale_, false));
    round.stream.launch(product({to_rank(round.d_narrow)}, views.lora_a, dx, 1, false));
  }
  return product(dy, views.weight, dx, 1, rank_ > 0);
}

void ExpertLinear::backward_weights(const Round& round, Operand x, Operand dy, ConstTensor weights) const {
  const UnitContext& context = round.context;
  const Views& views = pieces_[context.piece];
  const auto take = [&](const ParameterView& matrix, Operand gradient, Operand input, Tensor dbias = {}) {
    round.stream.launch(
        ops::GroupedLinearBackwardWeights{.rows = round.rows,
                                          .dy = gradient.matrix,
                                          .x = input.matrix,
                                          .gathers_dy = gradient.gathers,
                                          .gathers_x = input.gathers,
                                          .dweight = context.gradient(matrix),
                                          .dbias = dbias,
                                          .weights = dbias.empty() ? ConstTensor() : weights,
                                          .accumulate = !round.is_first || context.accumulates(matrix)});
  };
  if (!views.weight.frozen()) take(views.weight, dy, x, context.gradient(views.bias));
  if (rank_ == 0) return;
  take(views.lora_a, {to_rank(round.d_narrow)}, x);
  shrink(round, x);
  take(views.lora_b, dy, {to_rank(round.narrow)});
}

}  // namespace strata::models
