#include "models/layers/self_attention.h"

#include <algorithm>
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
          .scale = static_cast<float>(spec.scale.value_or(1 / std::sqrt(spec.head_size)))};
}

}  // namespace

SelfAttention::SelfAttention(const AttentionSpec& spec, const std::optional<Rope>& rope, Model& model,
                             UnitGroups& groups, ActivationLayout& layout)
    : shape_(own_heads(spec, layout.share())),
      rope_(spec.rope ? std::optional(model.add_rope(rope.value())) : std::nullopt),
      q_width_(shape_.heads * spec.head_size),
      kv_width_(shape_.kv_heads * spec.head_size),
      qkv_(Linear::split_by_outputs(
          spec.qkv, model.width,
          {spec.heads * spec.head_size, spec.kv_heads * spec.head_size, spec.kv_heads * spec.head_size},
          groups, layout)),
      out_(Linear::split_by_inputs(spec.out, spec.heads * spec.head_size, model.width, groups, layout)),
      projected_(layout.declare(Region::kept, qkv_.outputs())),
      mixed_(layout.declare(Region::cheap, q_width_)),
      log_sum_exp_(layout.declare(Region::cheap, shape_.heads, Values::fp32)),
      d_mixed_(layout.declare(Region::workspace, q_width_)),
      d_projected_(layout.declare(Region::pending, qkv_.outputs())) {
  if (std::ranges::count(model.attention_shapes, shape_) == 0) model.attention_shapes.push_back(shape_);
  if (spec.q_norm && spec.k_norm) {
    norms_ =
        HeadNorms{Norm(*spec.q_norm, shape_.head_size, groups), Norm(*spec.k_norm, shape_.head_size, groups),
                  layout.declare(Region::cheap, q_width_ + kv_width_)};
  }
}

double SelfAttention::flops_per_token(int64_t sequence_length) const {
  const auto length = static_cast<double>(sequence_length);
  const double window = shape_.window > 0 ? std::min(static_cast<double>(shape_.window), length) : length;
  const double mean_keys = window * (1 - window / (2 * length));
  return qkv_.flops_per_token() + out_.flops_per_token() + 4 * mean_keys * static_cast<double>(q_width_);
}

void SelfAttention::forward(const UnitContext& context, ConstTensor x, ConstTensor residual, Tensor y) const {
  qkv_.forward(context, x, context[projected_]);
  if (rope_ && !norms_) context.launch(rotation(context, q_and_k(context[projected_]), /*backward=*/false));
  attend(context);
  if (context.cache != nullptr) use_cache(context);
  out_.forward(context, context[mixed_], y, residual);
}

void SelfAttention::attend(const UnitContext& context) const {
  const Tensor projected = context[projected_];
  const Tensor qk = scored(context);
  if (norms_) {
    norm_and_rotate(context, norms_->q, q(projected), q(qk));
    norm_and_rotate(context, norms_->k, k(projected), k(qk));
  }
  context.launch(ops::Attention{.shape = shape_,
                                .documents = context.batch.documents,
                                .q = q(qk),
                                .k = k(qk),
                                .v = v(projected),
                                .y = context[mixed_],
                                .log_sum_exp = context[log_sum_exp_]});
}

void SelfAttention::backward_input(const UnitContext& context, ConstTensor dy, Tensor dx) const {
  const Tensor projected = context[projected_];
  const Tensor qk = scored(context);
  const Tensor d_projected = context[d_projected_];
  out_.backward_input(context, dy, context[d_mixed_]);
  context.launch(ops::AttentionBackward{.shape = shape_,
                                        .documents = context.batch.documents,
                                        .q = q(qk),
                                        .k = k(qk),
                                        .v = v(projected),
                                        .y = context[mixed_],
                                        .log_sum_exp = context[log_sum_exp_],
                                        .dy = context[d_mixed_],
                                        .dq = q(d_projected),
                                        .dk = k(d_projected),
                                        .dv = v(d_projected)});
  if (norms_) {
    norm_and_rotate_backward(context, norms_->q, q(projected), q(d_projected));
    norm_and_rotate_backward(context, norms_->k, k(projected), k(d_projected));
  } else if (rope_) {
    context.launch(rotation(context, q_and_k(d_projected), /*backward=*/true));
  }
  qkv_.backward_input(context, d_projected, dx);
}

void SelfAttention::backward_weights(const UnitContext& context, ConstTensor x, ConstTensor dy) const {
  qkv_.backward_weights(context, x, context[d_projected_]);
  out_.backward_weights(context, context[mixed_], dy);
}

// The cache is [sequence_length, k + v].
void SelfAttention::use_cache(const UnitContext& context) const {
  const int64_t added = context.batch.real_tokens, all = context.cached_tokens + added;
  const Tensor cache = Tensor::matrix(context.cache, context.shape.dtype, all, 2 * kv_width_);
  const Tensor keys = cache.slice_columns(0, kv_width_), values = cache.slice_columns(kv_width_, kv_width_);
  const Tensor qk = scored(context).slice_rows(0, added);
  context.launch(ops::Convert{.x = k(qk), .y = keys.slice_rows(context.cached_tokens, added)});
  context.launch(ops::Convert{.x = v(context[projected_].slice_rows(0, added)),
                              .y = values.slice_rows(context.cached_tokens, added)});
  if (context.cached_tokens == 0) return;
  const int64_t seen = shape_.window > 0 ? std::min(shape_.window, all) : all;
  context.launch(ops::CachedAttention{.shape = shape_,
                                      .q = q(qk),
                                      .k = keys.slice_rows(all - seen, seen),
                                      .v = values.slice_rows(all - seen, seen),
                                      .y = context[mixed_].slice_rows(0, 1)});
}

void SelfAttention::norm_and_rotate(const UnitContext& context, const Norm& norm, ConstTensor x,
                                    Tensor y) const {
  const ops::Norm op = norm.forward_op(context, x, y);
  if (!rope_) return context.launch(op);
  context.stream->launch_pair(op, rotation(context, y, /*backward=*/false));
}

void SelfAttention::norm_and_rotate_backward(const UnitContext& context, const Norm& norm, ConstTensor x,
                                             Tensor gradient) const {
  const ops::NormBackward op = norm.backward_op(context, x, gradient);
  if (!rope_) return context.launch(op);
  context.stream->launch_pair(rotation(context, gradient, /*backward=*/true), op);
}

ops::Rope SelfAttention::rotation(const UnitContext& context, Tensor heads, bool backward) const {
  const auto table = ConstTensor::matrix(
      context.constants.data + rope_.value() * context.shape.sequence_length * size_of(DType::f32),
      DType::f32, context.shape.sequence_length, shape_.head_size);
  return {.x = heads, .positions = context.batch.positions, .table = table, .backward = backward};
}

}  // namespace strata::models
