#include "models/layers/mixture.h"

#include "models/layers/tensor_parallel.h"

namespace strata::models {
namespace {

std::optional<Mlp> shared_expert(const BlockSpec& spec, const BlockParts& parts) {
  if (!spec.experts.value().has_shared) return {};
  return std::make_optional<Mlp>(spec.mlp, parts.model.width, parts.groups, parts.layout);
}

std::optional<Router> shared_gate(const ExpertsSpec& spec, const BlockParts& parts) {
  if (spec.shared_gate.empty()) return {};
  return Router::gate({{spec.shared_gate}, false, spec.deviation}, parts);
}

const ExpertsSpec::OwnNorms& norms_of(const BlockSpec& spec) {
  return spec.experts.value().own_norms.value();
}

}  // namespace

Mixture::Mixture(const BlockSpec& spec, int64_t layer, const BlockParts& parts)
    : experts_(spec.experts.value(), layer, parts),
      shared_(shared_expert(spec, parts)),
      gate_(shared_gate(spec.experts.value(), parts)),
      router_(Router::of_experts(spec.experts.value(), layer, parts)),
      x_(parts.layout.declare(Region::cheap, parts.model.width)),
      term_(parts.layout.declare(Region::workspace, shared_ ? parts.model.width : 0)),
      ungated_(parts.layout.declare(Region::kept, gate_ ? parts.model.width : 0)),
      d_ungated_(parts.layout.declare(Region::pending, ungated_.columns)) {}

double Mixture::flops_per_token(int64_t sequence_length) const {
  return router_.flops_per_token() + experts_.flops_per_token() +
         (shared_ ? shared_->flops_per_token(sequence_length) : 0) + (gate_ ? gate_->flops_per_token() : 0);
}

// The residual is larger than the experts' results, so it joins them last, and is rounded only once.
void Mixture::forward(const UnitContext& context, ConstTensor x, ConstTensor residual, Tensor y) const {
  if (context.piece == 0) router_.forward(context, x);
  experts_.forward(context, router_, x, y);
  if (!experts_.is_last(context)) return;
  add_shared(context, x, y);
  if (!residual.empty() && !y.empty()) context.launch(ops::Add{.x = residual, .y = y});
}

void Mixture::add_shared(const UnitContext& context, ConstTensor x, Tensor y) const {
  if (!shared_) return;
  if (!gate_) {
    shared_->forward(context, x, {}, y.empty() ? y : context[term_]);
    if (!y.empty()) context.launch(ops::Add{.x = context[term_], .y = y});
    return;
  }
  shared_->forward(context, x, {}, context[ungated_]);
  gate_->forward(context, x);
  if (y.empty()) return;
  context.launch(ops::ScaleRows{context[ungated_], gate_->weights(context).slice_rows(0, y.rows), y,
                                /*accumulate=*/true});
}

void Mixture::restore_cheap(const UnitContext& context) const {
  experts_.restore_cheap(context, context[x_]);
  if (shared_) shared_->restore_cheap(context);
}

void Mixture::backward_input(const UnitContext& context, ConstTensor dy, Tensor dx) const {
  experts_.backward(context, router_, context[x_], dy, dx);
  if (context.piece > 0) return;
  router_.backward_input(context, dx);
  if (gate_) {
    context.launch(ops::ScaleRows{.x = dy,
                                  .factors = gate_->weights(context).slice_rows(0, dy.rows),
                                  .y = context[d_ungated_],
                                  .other = context[ungated_],
                                  .dots = gate_->d_weights(context).slice_rows(0, dy.rows)});
    gate_->backward_input(context, dx);
  }
  if (!shared_) return;
  shared_->backward_input(context, gate_ ? context[d_ungated_] : dy, context[term_]);
  context.launch(ops::Add{.x = context[term_], .y = dx});
}

void Mixture::backward_weights(const UnitContext& context, ConstTensor x, ConstTensor dy) const {
  router_.backward_weights(context, x);
  if (gate_) gate_->backward_weights(context, x);
  if (shared_) shared_->backward_weights(context, x, gate_ ? context[d_ungated_] : dy);
}

NormedMixture::Path::Path(const NormSpec& first, const NormSpec& last, Region of_gradient,
                          const BlockParts& parts)
    : before(first, parts.model.width, parts.groups),
      after(last, parts.model.width, parts.groups),
      input(parts.layout.declare(Region::cheap, parts.model.width)),
      result(parts.layout.declare(Region::kept, parts.model.width)),
      d_result(parts.layout.declare(of_gradient, parts.model.width)) {}

NormedMixture::NormedMixture(const BlockSpec& spec, int64_t layer, const BlockParts& parts)
    : dense_(spec.mlp_norm, norms_of(spec).after_mlp, Region::pending, parts),
      routed_(norms_of(spec).before, norms_of(spec).after, Region::workspace, parts),
      router_norm_(norms_of(spec).router_norm, parts.model.width, parts.groups),
      mlp_(spec.mlp, parts.model.width, parts.groups, parts.layout),
      experts_(spec.experts.value(), layer, parts),
      router_(Router::of_experts(spec.experts.value(), layer, parts)),
      x_(parts.layout.declare(Region::cheap, parts.model.width)),
      router_input_(parts.layout.declare(Region::cheap, parts.model.width)),
      term_(parts.layout.declare(Region::workspace, parts.model.width)) {}

void NormedMixture::normalise(const UnitContext& context) const {
  for (const Path* path : {&dense_, &routed_})
    context.launch(path->before.forward_op(context, context[x_], context[path->input]));
  context.launch(router_norm_.forward_op(context, context[x_], context[router_input_]));
}

// The last norms need whole sums, so a tensor-parallel rank's part of y is its own rows.
void NormedMixture::forward(const UnitContext& context, ConstTensor /*x*/, ConstTensor residual,
                            Tensor y) const {
  using tensor_parallel::own_rows;
  if (context.piece == 0) {
    normalise(context);
    router_.forward(context, context[router_input_]);
    mlp_.forward(context, context[dense_.input], {}, context[dense_.result]);
  }
  experts_.forward(context, router_, context[routed_.input], context[routed_.result]);
  if (!experts_.is_last(context)) return;
  const auto own_result = [&](const Path& path) { return own_rows(context, context[path.result]); };
  for (const Path* path : {&dense_, &routed_})
    tensor_parallel::sum(context, context[path->result], own_result(*path));
  if (y.empty()) return;
  if (context.share.degree > 1) context.launch(ops::Zero{y});
  const Tensor term = own_rows(context, context[term_]);
  context.launch(dense_.after.forward_op(context, own_result(dense_), own_rows(context, y)));
  context.launch(routed_.after.forward_op(context, own_result(routed_), term));
  context.launch(ops::Add{.x = term, .y = own_rows(context, y)});
  if (!residual.empty()) context.launch(ops::Add{.x = residual, .y = y});
}

void NormedMixture::restore_cheap(const UnitContext& context) const {
  normalise(context);
  mlp_.restore_cheap(context);
  experts_.restore_cheap(context, context[routed_.input]);
}

void NormedMixture::take_d_result(const UnitContext& context, const Path& path, ConstTensor dy) {
  using tensor_parallel::own_rows;
  const Tensor rows = own_rows(context, context[path.d_result]);
  context.launch(ops::Convert{.x = own_rows(context, dy), .y = rows});
  context.launch(path.after.backward_op(context, own_rows(context, context[path.result]), rows));
  tensor_parallel::gather(context, rows, context[path.d_result]);
}

// A norm's backward pass is linear, so each tensor-parallel rank takes its own part of a gradient through it.
void NormedMixture::backward_input(const UnitContext& context, ConstTensor dy, Tensor dx) const {
  if (experts_.is_last(context)) take_d_result(context, routed_, dy);
  experts_.backward(context, router_, context[routed_.input], context[routed_.d_result], dx);
  if (context.piece > 0) return;
  context.launch(routed_.before.backward_op(context, context[x_], dx));

  const Tensor term = context[term_];
  const auto add_through = [&](const Norm& norm) {
    context.launch(norm.backward_op(context, context[x_], term));
    context.launch(ops::Add{.x = term, .y = dx});
  };
  context.launch(ops::Zero{term});
  router_.backward_input(context, term);
  add_through(router_norm_);
  take_d_result(context, dense_, dy);
  mlp_.backward_input(context, context[dense_.d_result], term);
  add_through(dense_.before);
}

void NormedMixture::backward_weights(const UnitContext& context, ConstTensor /*x*/,
                                     ConstTensor /*dy*/) const {
  router_.backward_weights(context, context[router_input_]);
  mlp_.backward_weights(context, context[dense_.input], context[dense_.d_result]);
}

}  // namespace strata::models
