#include "models/layers/self_attention.h"

#include <cmath>

#include "core/error.h"

namespace strata::models {
namespace {

ops::AttentionShape own_heads(const AttentionSpec& spec, const TensorShare& share) {
  STRATA_CHECK(spec.kv_heads % share.degree == 0);
  return {.heads = spec.heads / share.degree,
          .kv_heads = spec.kv_heads / share.degree,
          .head_size = spec.head_size,
          .window = spec.window,
          .scale = static_cast<float>(spec.scale.value_or(1 / std::sqrt(spec.head_size))),
          .cap = static_cast<float>(spec.cap),
          .has_sinks = !spec.sinks.empty()};
}

Linear input_projection(const AttentionSpec& spec, const BlockParts& parts) {
  const int64_t size = spec.head_size;
  std::vector<int64_t> outputs = {spec.heads * size, spec.kv_heads * size, spec.kv_heads * size};
  outputs.resize(spec.keys_from ? 1 : spec.values_are_keys ? 2 : 3);
  if (!spec.gated)
    return Linear::split_by_outputs(spec.qkv, parts.model.width, outputs, parts.groups, parts.layout);

  // The module's rows alternate between a head's query and its gate. Here all gates come first.
  const TensorShare& share = parts.layout.share();
  std::vector<Linear::Rows> rows;
  for (const int64_t half : {1, 0}) {
    for (int64_t head = share.of(spec.heads).first; head < share.of(spec.heads).end(); ++head)
      rows.push_back({0, 2 * outputs[0], {(2 * head + half) * size, size}});
  }
  for (size_t module = 1; module < outputs.size(); ++module)
    Linear::add_sections(module, {outputs[module]}, share, rows);
  return Linear::of_rows(spec.qkv, parts.model.width, rows, parts.groups, parts.layout);
}

}  // namespace

SelfAttention::SelfAttention(const AttentionSpec& spec, const BlockParts& parts)
    : shape_(own_heads(spec, parts.layout.share())),
      q_width_(shape_.heads * spec.head_size),
      kv_width_(shape_.kv_heads * spec.head_size),
      gate_width_(spec.gated ? q_width_ : 0),
      qkv_(input_projection(spec, parts)),
      out_(Linear::split_by_inputs(spec.out, spec.heads * spec.head_size, parts.model.width, parts.groups,
                                   parts.layout)),
      own_heads_(parts.layout.share().of(spec.heads)),
      projected_(parts.layout.declare(Region::kept, qkv_.outputs())),
      d_projected_(parts.layout.declare(Region::pending, qkv_.outputs())),
      mixed_(parts.layout.declare(Region::cheap, q_width_)),
      d_mixed_(parts.layout.declare(Region::workspace, q_width_)),
      gated_(spec.gated ? parts.layout.declare(Region::cheap, q_width_) : mixed_),
      log_sum_exp_(parts.layout.declare(Region::cheap, shape_.heads, Values::fp32)) {
  auto& [model, groups, layout, skips] = parts;
  add_attention_heads(shape_, model);
  model.evenly_split.emplace("key/value heads", spec.kv_heads);
  declare_inputs(spec, parts);
  if (shape_.has_sinks) {
    const Initializer random = {.deviation = static_cast<float>(spec.qkv.deviation)};
    sinks_ = groups.declare(kNorms, {Piece::whole({spec.sinks, {spec.heads}, random})});
  }

  if (spec.keys_from) {
    const Range all = {0, spec.kv_heads * spec.head_size};
    borrowed_ = {skips.read(SkipRoute::Kind::keys, *spec.keys_from, all, layout),
                 skips.read(SkipRoute::Kind::values, *spec.keys_from, all, layout)};
    dk_ = layout.declare(Region::workspace, kv_width_);
  }
  if (spec.keys_from || spec.values_are_keys) dv_ = layout.declare(Region::workspace, kv_width_);
  if (const auto keys = skips.made(SkipRoute::Kind::keys, layout))
    lent_ = {*keys, skips.made(SkipRoute::Kind::values, layout).value()};
}

void SelfAttention::declare_inputs(const AttentionSpec& spec, const BlockParts& parts) {
  std::optional<Rope> q_rope, k_rope;
  bool one_rope = false;
  if (spec.rope) {
    RopeSpec rope = spec.own_rope ? *spec.own_rope : parts.model.config_rope.value();
    one_rope = rope.query_growth == 0 && !spec.q_norm && !spec.keys_from;
    q_rope.emplace(rope, spec.head_size, parts.model);
    rope.query_growth = 0;
    if (!one_rope && !spec.keys_from) k_rope.emplace(rope, spec.head_size, parts.model);
  }
  const int64_t k_first = gate_width_ + q_width_;
  q_ = {{gate_width_, q_width_ + (one_rope ? kv_width_ : 0)}, q_rope};
  k_ = {{k_first, kv_width_}, k_rope};
  v_ = {{k_first + (spec.values_are_keys ? 0 : kv_width_), kv_width_}, std::nullopt};

  const auto add_norm = [&](AttentionInput& input, const NormSpec& norm, int64_t heads) {
    input.add_norm(Norm(norm, (spec.norms_span_heads ? heads : 1) * spec.head_size, parts.groups),
                   spec.norms_span_heads, parts.layout);
  };
  if (spec.q_norm) add_norm(q_, *spec.q_norm, spec.heads);
  if (spec.k_norm) add_norm(k_, *spec.k_norm, spec.kv_heads);
  if (spec.v_norm_epsilon && !spec.keys_from)
    v_.add_norm(Norm(*spec.v_norm_epsilon, spec.head_size), /*spans_heads=*/false, parts.layout);
}

double SelfAttention::flops_per_token(int64_t sequence_length) const {
  return qkv_.flops_per_token() + out_.flops_per_token() + attention_flops_per_token(shape_, sequence_length);
}

SelfAttention::Heads SelfAttention::heads(const UnitContext& context) const {
  const ConstTensor projected = context[projected_],
                    q = q_.result(context, projected).slice_columns(0, q_width_);
  if (borrowed_) return {q, borrowed_->k.fetched(context), borrowed_->v.fetched(context)};
  return {q, k_.result(context, projected), v_.result(context, projected)};
}

ops::Attention SelfAttention::attention_op(const UnitContext& context) const {
  const auto [q, k, v] = heads(context);
  const ConstTensor sinks = context.weight(sinks_);
  return {shape_,
          context.batch.documents,
          q,
          k,
          v,
          context[mixed_],
          context[log_sum_exp_],
          sinks.empty() ? sinks : sinks.slice_columns(own_heads_)};
}

void SelfAttention::forward(const UnitContext& context, ConstTensor x, ConstTensor residual, Tensor y) const {
  qkv_.forward(context, x, context[projected_]);
  q_.rotate_in_place(context, context[projected_]);
  k_.rotate_in_place(context, context[projected_]);
  attend(context);
  if (context.cache != nullptr) use_key_cache(context, attention_op(context));
  if (lent_ && !context.output.empty()) {
    lent_->k.write(context, heads(context).k);
    lent_->v.write(context, heads(context).v);
  }
  apply_gate(context);
  out_.forward(context, context[gated_], y, residual);
}

void SelfAttention::restore_cheap(const UnitContext& context) const {
  attend(context);
  apply_gate(context);
}

void SelfAttention::attend(const UnitContext& context) const {
  for (const AttentionInput* input : {&q_, &k_, &v_}) input->normalise(context, context[projected_]);
  if (borrowed_) {
    borrowed_->k.fetch(context);
    borrowed_->v.fetch(context);
  }
  context.launch(attention_op(context));
}

void SelfAttention::apply_gate(const UnitContext& context) const {
  if (gate_width_ == 0) return;
  context.launch(ops::Activation{.kind = ops::ActivationKind::sigmoid,
                                 .x = context[projected_].slice_columns(0, gate_width_),
                                 .y = context[gated_],
                                 .factor = context[mixed_]});
}

void SelfAttention::backward_input(const UnitContext& context, ConstTensor dy, Tensor dx) const {
  const Tensor d_projected = context[d_projected_], d_mixed = context[d_mixed_];
  out_.backward_input(context, dy, d_mixed);
  if (gate_width_ > 0) {
    context.launch(ops::ActivationBackward{.kind = ops::ActivationKind::sigmoid,
                                           .x = context[projected_].slice_columns(0, gate_width_),
                                           .dy = d_mixed,
                                           .dx = d_projected.slice_columns(0, gate_width_),
                                           .factor = context[mixed_],
                                           .dfactor = d_mixed});
  }
  const ops::Attention attention = attention_op(context);
  const Tensor dsinks = context.started_gradient(sinks_);
  const Tensor dk = dk_ ? context[*dk_] : d_projected.slice_columns(k_.columns());
  const Tensor dv = dv_ ? context[*dv_] : d_projected.slice_columns(v_.columns());
  context.launch(ops::AttentionBackward{.shape = shape_,
                                        .documents = context.batch.documents,
                                        .q = attention.q,
                                        .k = attention.k,
                                        .v = attention.v,
                                        .y = context[mixed_],
                                        .log_sum_exp = context[log_sum_exp_],
                                        .dy = d_mixed,
                                        .dq = d_projected.slice_columns(gate_width_, q_width_),
                                        .dk = dk,
                                        .dv = dv,
                                        .sinks = attention.sinks,
                                        .dsinks = dsinks.empty() ? dsinks : dsinks.slice_columns(own_heads_),
                                        .accumulate = !dsinks.empty()});
  backward_inputs(context, dk, dv);
  qkv_.backward_input(context, d_projected, dx);
}

void SelfAttention::backward_inputs(const UnitContext& context, Tensor dk, Tensor dv) const {
  const ConstTensor projected = context[projected_];
  if (lent_) {
    context.launch(ops::Add{.x = lent_->k.fetch_gradient(context), .y = dk});
    context.launch(ops::Add{.x = lent_->v.fetch_gradient(context), .y = dv});
  }
  q_.backward(context, projected, context[d_projected_].slice_columns(q_.columns()));
  if (borrowed_) {
    borrowed_->k.add_gradient(context, dk);
    borrowed_->v.add_gradient(context, dv);
    return;
  }
  k_.backward(context, projected, dk);
  v_.backward(context, projected, dv);
  if (v_.columns() == k_.columns()) context.launch(ops::Add{.x = dv, .y = dk});
}

void SelfAttention::backward_weights(const UnitContext& context, ConstTensor x, ConstTensor dy) const {
  qkv_.backward_weights(context, x, context[d_projected_]);
  out_.backward_weights(context, context[gated_], dy);
}

}  // namespace strata::models
