#include "models/layers/self_attention.h"

#include <algorithm>

#include "core/error.h"

namespace strata {
namespace {

ops::AttentionShape own_heads(ops::AttentionShape shape, const TensorShare& share) {
  STRATA_CHECK(shape.kv_heads % share.degree == 0);
  shape.heads /= share.degree;
  shape.kv_heads /= share.degree;
  return shape;
}

int64_t width_of(int64_t heads, const SelfAttentionSpec& spec) {
  return heads * spec.shape.head_size;
}

}  // namespace

SelfAttention::SelfAttention(const SelfAttentionSpec& spec, int64_t width, ParameterGroup& matrices,
                             ParameterGroup& norms, ActivationLayout& layout)
    : shape_(own_heads(spec.shape, layout.share())),
      rope_(spec.rope),
      q_width_(width_of(shape_.heads, spec)),
      kv_width_(width_of(shape_.kv_heads, spec)),
      qkv_(Linear::split_by_outputs(spec.qkv, width,
                                    {width_of(spec.shape.heads, spec), width_of(spec.shape.kv_heads, spec),
                                     width_of(spec.shape.kv_heads, spec)},
                                    layout.share(), matrices)),
      out_(Linear::split_by_inputs(spec.out, width_of(spec.shape.heads, spec), width, layout.share(),
                                   matrices)),
      projected_(layout.declare(Region::kept, qkv_.outputs())),
      mixed_(layout.declare(Region::cheap, q_width_)),
      statistics_(layout.declare(Region::cheap, shape_.heads, Values::fp32)),
      d_mixed_(layout.declare(Region::workspace, q_width_)),
      d_projected_(layout.declare(Region::pending, qkv_.outputs())) {
  if (spec.q_norm && spec.k_norm) {
    norms_ =
        HeadNorms{Norm(*spec.q_norm, shape_.head_size, norms), Norm(*spec.k_norm, shape_.head_size, norms),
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
  if (!norms_) rotate(context, context[projected_], /*backward=*/false);
  restore_cheap(context);
  out_.forward(context, context[mixed_], y, residual);
}

void SelfAttention::restore_cheap(const UnitContext& context) const {
  const Tensor projected = context[projected_];
  const Tensor qk = scored(context);
  if (norms_) {
    norms_->q.forward(context, q(projected), q(qk));
    norms_->k.forward(context, k(projected), k(qk));
    rotate(context, qk, /*backward=*/false);
  }
  context.launch(ops::Attention{.shape = shape_,
                                .documents = context.batch.documents,
                                .q = q(qk),
                                .k = k(qk),
                                .v = v(projected),
                                .y = context[mixed_],
                                .statistics = context[statistics_]});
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
                                        .statistics = context[statistics_],
                                        .dy = context[d_mixed_],
                                        .dq = q(d_projected),
                                        .dk = k(d_projected),
                                        .dv = v(d_projected)});
  rotate(context, d_projected, /*backward=*/true);
  if (norms_) {
    norms_->q.backward(context, q(projected), q(d_projected));
    norms_->k.backward(context, k(projected), k(d_projected));
  }
  qkv_.backward_input(context, d_projected, dx);
}

void SelfAttention::backward_weights(const UnitContext& context, ConstTensor x, ConstTensor dy) const {
  qkv_.backward_weights(context, x, context[d_projected_]);
  out_.backward_weights(context, context[mixed_], dy);
}

void SelfAttention::rotate(const UnitContext& context, Tensor joint, bool backward) const {
  if (!rope_) return;
  const auto table = ConstTensor::matrix(context.constants.data, DType::f32, context.shape.sequence_length,
                                         shape_.head_size);
  context.launch(ops::Rope{.x = joint.slice_columns(0, q_width_ + kv_width_),
                           .positions = context.batch.positions,
                           .table = table,
                           .backward = backward});
}

}  // namespace strata
