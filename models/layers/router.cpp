#include "models/layers/router.h"

#include <cmath>

#include "models/layers/tensor_parallel.h"

namespace strata::models {
namespace {

Tensor as_integers(Tensor words) {
  words.dtype = DType::i32;
  return words;
}

}  // namespace

Router::Router(const RouterSpec& spec, int64_t experts, const BlockParts& parts)
    : policy_{spec.scores == RouterSpec::Scores::softmax ? ops::RouterPolicy::Scores::softmax
                                                         : ops::RouterPolicy::Scores::sigmoid,
              spec.chosen,
              spec.renormalises,
              static_cast<float>(spec.scale),
              spec.groups,
              spec.kept_groups},
      logits_(parts.layout.declare(Region::kept, experts, Values::exchanged_fp32)),
      experts_(parts.layout.declare(Region::kept, spec.chosen, Values::exchanged_fp32)),
      weights_(parts.layout.declare(Region::kept, spec.chosen, Values::exchanged_fp32)),
      d_weights_(parts.layout.declare(Region::workspace, spec.chosen, Values::exchanged_fp32)),
      d_logits_(parts.layout.declare(Region::pending, experts)) {
  const int64_t width = parts.model.width;
  const TensorShare& share = parts.layout.share();
  const std::string& module = spec.logits.names.front();
  parts.model.evenly_split.emplace("hidden channels", width);
  const Parameter weight = {.name = module + ".weight",
                            .shape = {experts, width},
                            .initializer = {.deviation = static_cast<float>(spec.logits.deviation)},
                            .is_stored_in_fp32 = !spec.choice_bias.empty()};  // as `transformers` keeps it
  weight_ =
      parts.groups.declare(kMatrices, {Piece::of_columns(weight, share.of(width), share.room_for(width))});
  if (spec.logits.bias)
    logit_bias_ = parts.groups.declare(kNorms, {Piece::whole({module + ".bias", {experts}})});
  if (!spec.expert_scale.empty())
    expert_scale_ = parts.groups.declare(kNorms, {Piece::whole({spec.expert_scale, {experts}, {.mean = 1}})});
}

Router Router::of_experts(const ExpertsSpec& spec, int64_t layer, const BlockParts& parts) {
  Router router(spec.router, spec.count, parts);
  if (spec.own_norms) router.logit_scale_ = static_cast<float>(1 / std::sqrt(parts.model.width));
  std::vector<RouterLoads>& all = parts.model.routers;
  all.push_back({layer, spec.count, all.empty() ? 0 : all.back().end()});
  router.loads_ = {all.back().first, spec.count + 1};

  const double usage = static_cast<double>(spec.router.chosen) / static_cast<double>(spec.count);
  if (const std::string& name = spec.router.choice_bias; !name.empty()) {
    router.choice_bias_ = parts.groups.declare(
        kBalance,
        {Piece::whole({.name = name, .shape = {spec.count}, .is_stored_in_fp32 = true, .usage = usage})});
  }
  router.frequencies_ =
      parts.groups.declare(kBalance, {Piece::whole({.name = spec.name + ".frequencies",
                                                    .shape = {spec.count},
                                                    .initializer = {.mean = static_cast<float>(usage)},
                                                    .usage = usage,
                                                    .is_statistic = true})});
  return router;
}

Router Router::gate(const LinearSpec& logit, const BlockParts& parts) {
  return {{.logits = logit, .scores = RouterSpec::Scores::sigmoid, .chosen = 1}, 1, parts};
}

ConstTensor Router::experts(const UnitContext& context) const {
  return as_integers(context[experts_]);
}

ops::RouterInputs Router::inputs(const UnitContext& context, int64_t rows) const {
  return {.policy = policy_,
          .logits = context[logits_].slice_rows(0, rows),
          .logit_bias = context.weight(logit_bias_),
          .expert_scale = context.weight(expert_scale_),
          .frequencies = context.weight(frequencies_),
          .real_tokens = context.batch.real_tokens};
}

// The logits are fp32, since rounding them would tie experts. What all tensor-parallel ranks find alike
// counts on the first.
void Router::forward(const UnitContext& context, ConstTensor x) const {
  const Tensor logits = context[logits_].slice_rows(0, x.rows);
  context.launch(ops::Linear{
      .x = tensor_parallel::own_columns(context, x), .weight = context.weight(weight_), .y = logits});
  tensor_parallel::sum(context, logits, logits);
  if (logit_scale_ != 1) context.launch(ops::Scale{logit_scale_, logits});
  const bool counts = context.share.index == 0 && !context.loads.empty() && !loads_.empty();
  context.launch(ops::Route{.in = inputs(context, context.batch.exchanged_tokens()),
                            .choice_bias = context.weight(choice_bias_),
                            .experts = as_integers(context[experts_]),
                            .weights = context[weights_],
                            .totals = counts ? context.loads.slice_columns(loads_) : Tensor()});
}

void Router::backward_input(const UnitContext& context, Tensor dx) const {
  const Tensor d_weights = context[d_weights_].slice_rows(0, dx.rows), d_logits = context[d_logits_];
  const auto own_gradient = [&](const ParameterView& view) {
    const Tensor gradient = context.started_gradient(view);
    return context.share.index == 0 ? gradient : Tensor();
  };
  tensor_parallel::sum(context, d_weights, d_weights);
  context.launch(ops::RouteBackward{.in = inputs(context, dx.rows),
                                    .experts = experts(context).slice_rows(0, dx.rows),
                                    .d_weights = d_weights,
                                    .imbalance_weight = context.imbalance_weight,
                                    .d_logits = d_logits,
                                    .d_logit_bias = own_gradient(logit_bias_),
                                    .d_expert_scale = own_gradient(expert_scale_),
                                    .counts = own_gradient(frequencies_)});
  if (const Tensor counts = context.gradient(choice_bias_); !counts.empty())
    context.launch(ops::Convert{.x = context.gradient(frequencies_), .y = counts});
  if (logit_scale_ != 1) context.launch(ops::Scale{logit_scale_, d_logits});
  context.launch(ops::LinearBackwardInput{d_logits, context.weight(weight_),
                                          tensor_parallel::own_columns(context, dx),
                                          /*accumulate=*/true});
}

void Router::backward_weights(const UnitContext& context, ConstTensor x) const {
  if (weight_.frozen()) return;
  context.launch(ops::LinearBackwardWeights{.dy = context[d_logits_],
                                            .x = tensor_parallel::own_columns(context, x),
                                            .dweight = context.gradient(weight_),
                                            .accumulate = context.accumulates(weight_)});
}

}  // namespace strata::models
