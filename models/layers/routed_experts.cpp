#include "models/layers/routed_experts.h"

#include <algorithm>

namespace strata::models {
namespace {

ops::ExpertCurve curve_of(const ExpertsSpec& spec) {
  using Kind = ops::ExpertCurve::Kind;
  if (spec.limit > 0) return {Kind::clamped, static_cast<float>(spec.limit), static_cast<float>(spec.alpha)};
  return {spec.activation == MlpSpec::Activation::silu ? Kind::silu : Kind::gelu_tanh};
}

Range add_places(const HeldExperts& held, int64_t experts, std::vector<int32_t>& all) {
  const Range places = {std::ssize(all), experts};
  all.resize(places.end(), ops::kNoExpert);
  for (int32_t place = 0; place < std::ssize(held.numbers); ++place)
    all[places.first + held.numbers[place]] = place;
  return places;
}

template <typename Function>
std::function<void(int)> only_if(bool wanted, const Function& function) {
  return wanted ? std::function<void(int)>(std::cref(function)) : nullptr;
}

}  // namespace

RoutedExperts::RoutedExperts(const ExpertsSpec& spec, int64_t layer, const BlockParts& parts)
    : held_(layer, parts.model),
      exchange_(parts.model.expert_share.degree, parts.model.expert_share.index, parts.model.share.overlaps),
      up_(spec, "gate_up_proj", 2 * spec.hidden_width, parts.model.width, held_, parts.groups),
      down_(spec, "down_proj", parts.model.width, spec.hidden_width, held_, parts.groups),
      curve_(curve_of(spec)),
      width_(parts.model.width),
      hidden_width_(spec.hidden_width),
      chosen_(spec.router.chosen),
      places_(add_places(held_, spec.count, parts.model.expert_places)),
      even_rows_(static_cast<double>(chosen_) / parts.model.share.degree) {
  const int64_t replicas = exchange_.replicas(), most_rows = replicas * std::min(chosen_, held_.most_room);
  round_rows_ = std::min(most_rows, divide_up(2 * replicas * chosen_ * held_.most_room, spec.count));

  ActivationLayout& layout = parts.layout;
  all_x_ = exchange_.declare(Region::cheap, width_, Values::exchanged, layout);
  all_dy_ = exchange_.declare(Region::workspace, width_, Values::exchanged, layout);
  all_results_ = exchange_.declare(Region::workspace, width_, Values::exchanged, layout);
  all_experts_ = exchange_.declare(Region::workspace, chosen_, Values::exchanged_fp32, layout);
  all_weights_ = exchange_.declare(Region::kept, chosen_, Values::exchanged_fp32, layout);
  all_d_weights_ = exchange_.declare(Region::workspace, chosen_, Values::exchanged_fp32, layout);
  offsets_ =
      layout.declare(Region::kept, divide_up(exchange_.chunks() * (held_.most_room + 1), kTokenMultiple),
                     Values::exchanged_fp32);
  routes_ = layout.declare(Region::kept, most_rows, Values::exchanged_fp32);
  rows_ = layout.declare(Region::kept, replicas * chosen_, Values::exchanged_fp32);
  kept_raised_ = layout.declare(Region::kept, round_rows_ * 2 * hidden_width_, Values::exchanged);

  const auto for_round = [&](int64_t columns) {
    return layout.declare(Region::workspace, divide_up(round_rows_ * columns, exchange_.chunks()),
                          Values::exchanged);
  };
  raised_ = for_round(round_rows_ < most_rows ? 2 * hidden_width_ : 0);
  d_raised_ = for_round(2 * hidden_width_);
  activated_ = for_round(hidden_width_);
  results_ = for_round(width_);
  narrow_ = for_round(std::max(up_.lora_rank(), down_.lora_rank()));
  d_narrow_ = for_round(std::max(up_.lora_rank(), down_.lora_rank()));
}

Tensor RoutedExperts::rows_in(const UnitContext& context, const Activation& room, int64_t columns,
                              int chunk) const {
  const int64_t rows = round_rows_ * exchange_.own_tokens(context);
  return Tensor::matrix(context[room].data, context.shape.dtype, (chunk + 1) * rows, columns)
      .slice_rows(chunk * rows, rows);
}

ops::SortRoutes RoutedExperts::sorting(const UnitContext& context, const Router& router, int chunk) const {
  const auto integers = [&](const Activation& room, int64_t rows, int64_t columns) {
    return Tensor::matrix(context[room].data, DType::i32, (chunk + 1) * rows, columns)
        .slice_rows(chunk * rows, rows);
  };
  const int64_t tokens = exchange_.own_tokens(context);
  return {.experts = exchange_.all(context, chunk, all_experts_, router.experts(context)),
          .places = context.expert_places.slice_columns(places_),
          .offsets = integers(offsets_, 1, held_.room + 1),
          .routes = integers(routes_, 1, tokens * routes_.columns),
          .rows = integers(rows_, exchange_.replicas() * tokens, chosen_)};
}

void RoutedExperts::for_each_round(const UnitContext& context, const ops::SortRoutes& sorted, int chunk,
                                   Stream& stream,
                                   const std::function<void(const Round&, Tensor)>& work) const {
  const Range places = held_.places_of(context.piece);
  if (places.empty()) return;
  const int64_t tokens = sorted.rows.rows, size = round_rows_ * exchange_.own_tokens(context);
  const int64_t rank = std::max(up_.lora_rank(), down_.lora_rank());
  // A token has at most one row at each place, so no row of this piece lies further.
  const int64_t end = tokens * std::min(chosen_, places.end());
  for (int64_t first = 0; first < end; first += size) {
    const ops::ExpertRows rows = {
        .offsets = sorted.offsets.slice_columns(places.first, places.count + 1),
        .routes = sorted.routes,
        .chosen = chosen_,
        .window = {first, size},
        .expected = first > 0 ? 0 : divide_up(tokens * chosen_ * places.count, places_.count)};
    work({context, stream, rows, rows_in(context, narrow_, rank), rows_in(context, d_narrow_, rank),
          chunk == 0 && first == 0},
         first == 0 ? rows_in(context, kept_raised_, 2 * hidden_width_, chunk)
                    : rows_in(context, raised_, 2 * hidden_width_));
  }
}

void RoutedExperts::forward(const UnitContext& context, const Router& router, ConstTensor x, Tensor y) const {
  const auto bring = [&](int chunk) {
    exchange_.send(context, chunk, x, all_x_);
    exchange_.send(context, chunk, router.experts(context), all_experts_);
    exchange_.send(context, chunk, router.weights(context), all_weights_);
  };
  const auto work = [&](int chunk, Stream& stream) {
    const ops::SortRoutes sorted = sorting(context, router, chunk);
    if (context.piece == 0) stream.launch(sorted);
    const ExpertLinear::Operand tokens = {exchange_.all(context, chunk, all_x_, x), /*gathers=*/true};
    const Tensor activated = rows_in(context, activated_, hidden_width_),
                 results = rows_in(context, results_, width_);
    for_each_round(context, sorted, chunk, stream, [&](const Round& round, Tensor raised) {
      const bool is_kept = round.rows.window.first == 0;
      if (y.empty()) {
        if (is_kept) stream.launch(up_.forward(round, tokens, raised));
        return;
      }
      stream.launch_pair(up_.forward(round, tokens, raised),
                         ops::ExpertActivation{round.rows, curve_, raised, activated});
      stream.launch_pair(
          down_.forward(round, {activated}, results),
          ops::CombineRoutes{.rows = round.rows,
                             .row_of_route = sorted.rows,
                             .x = results,
                             .weights = exchange_.all(context, chunk, all_weights_, router.weights(context)),
                             .y = exchange_.all(context, chunk, all_results_, y),
                             .accumulate = context.piece > 0 || !is_kept});
    });
  };
  const auto send_back = [&](int chunk) { exchange_.sum_back(context, chunk, all_results_, y); };
  exchange_.for_each_chunk(context, only_if(context.piece == 0, bring), std::cref(work),
                           only_if(is_last(context) && !y.empty(), send_back));
}

void RoutedExperts::restore_cheap(const UnitContext& context, ConstTensor x) const {
  for (int chunk = 0; exchange_.replicas() > 1 && chunk < exchange_.chunks(); ++chunk)
    exchange_.send(context, chunk, x, all_x_);
}

void RoutedExperts::backward(const UnitContext& context, const Router& router, ConstTensor x, ConstTensor dy,
                             Tensor dx) const {
  const bool starts_sum = held_.places_of(context.piece).end() == held_.room;
  const auto bring = [&](int chunk) { exchange_.send(context, chunk, dy, all_dy_); };
  const auto work = [&](int chunk, Stream& stream) {
    const ops::SortRoutes sorted = sorting(context, router, chunk);
    const ExpertLinear::Operand tokens = {exchange_.all(context, chunk, all_x_, x), /*gathers=*/true},
                                d_tokens = {exchange_.all(context, chunk, all_dy_, dy), /*gathers=*/true};
    const ConstTensor weights = exchange_.all(context, chunk, all_weights_, router.weights(context));
    const Tensor d_weights = exchange_.all(context, chunk, all_d_weights_, router.d_weights(context));
    const Tensor activated = rows_in(context, activated_, hidden_width_),
                 results = rows_in(context, results_, width_),
                 d_raised = rows_in(context, d_raised_, 2 * hidden_width_);
    if (is_last(context)) stream.launch(ops::Zero{d_weights});
    for_each_round(context, sorted, chunk, stream, [&](const Round& round, Tensor raised) {
      const bool is_kept = round.rows.window.first == 0;
      if (!is_kept) stream.launch(up_.forward(round, tokens, raised));
      stream.launch_pair(down_.backward_input(round, d_tokens, activated),
                         ops::ExpertActivationBackward{
                             .rows = round.rows,
                             .curve = curve_,
                             .x = raised,
                             .dy = activated,
                             .weights = weights,
                             .dx = d_raised,
                             .weighted = activated,
                             .d_weights = d_weights,
                             .bias = down_.bias(context),
                             .d_tokens = down_.bias(context).empty() ? ConstTensor() : d_tokens.matrix});
      down_.backward_weights(round, {activated}, d_tokens, weights);
      stream.launch_pair(up_.backward_input(round, {d_raised}, results),
                         ops::CombineRoutes{.rows = round.rows,
                                            .row_of_route = sorted.rows,
                                            .x = results,
                                            .y = exchange_.all(context, chunk, all_results_, dx),
                                            .accumulate = !starts_sum || !is_kept});
      up_.backward_weights(round, tokens, {d_raised});
    });
  };
  const auto send_back = [&](int chunk) {
    exchange_.sum_back(context, chunk, all_results_, dx);
    exchange_.sum_back(context, chunk, all_d_weights_, router.d_weights(context));
  };
  exchange_.for_each_chunk(context, only_if(is_last(context), bring), std::cref(work),
                           only_if(context.piece == 0, send_back));
}

}  // namespace strata::models
