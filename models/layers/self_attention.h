#pragma once

#include <optional>

#include "models/layers/linear.h"
#include "models/layers/norm.h"
#include "models/layers/sublayer.h"

namespace strata::models {

// y = residual + out(attention(rope(norm(q)), rope(norm(k)), v)), where [q | k | v] = qkv(x), over this
// rank's heads.
class SelfAttention final : public Sublayer {
 public:
  // Adds its shape and its RoPE table to `model`.
  SelfAttention(const AttentionSpec& spec, const std::optional<Rope>& rope, Model& model, UnitGroups& groups,
                ActivationLayout& layout);

  double flops_per_token(int64_t sequence_length) const override;
  int64_t cache_bytes(const BatchShape& shape) const override {
    return shape.sequence_length * 2 * kv_width_ * size_of(shape.dtype);
  }

  void forward(const UnitContext& context, ConstTensor x, ConstTensor residual, Tensor y) const override;
  void restore_cheap(const UnitContext& context) const override { attend(context); }
  void backward_input(const UnitContext& context, ConstTensor dy, Tensor dx) const override;
  void backward_weights(const UnitContext& context, ConstTensor x, ConstTensor dy) const override;

 private:
  struct HeadNorms {
    Norm q, k;
    Activation qk;  // [T, q + k]: normalised, then rotated
  };

  // Columns of a [T, q + k (+ v)] matrix.
  Tensor q(Tensor joint) const { return joint.slice_columns(0, q_width_); }
  Tensor k(Tensor joint) const { return joint.slice_columns(q_width_, kv_width_); }
  Tensor q_and_k(Tensor joint) const { return joint.slice_columns(0, q_width_ + kv_width_); }
  Tensor v(Tensor joint) const { return joint.slice_columns(q_width_ + kv_width_, kv_width_); }

  // The matrix whose q and k go into attention.
  Tensor scored(const UnitContext& context) const { return context[norms_ ? norms_->qk : projected_]; }

  void attend(const UnitContext& context) const;  // from projected_ to mixed_
  void use_cache(const UnitContext& context) const;

  // For the heads of q or of k. A back end may do each in one kernel: see Stream::launch_pair.
  void norm_and_rotate(const UnitContext& context, const Norm& norm, ConstTensor x, Tensor y) const;
  void norm_and_rotate_backward(const UnitContext& context, const Norm& norm, ConstTensor x,
                                Tensor gradient) const;
  ops::Rope rotation(const UnitContext& context, Tensor heads, bool backward) const;

  ops::AttentionShape shape_;
  std::optional<int64_t> rope_;  // as Model::add_rope gives it
  int64_t q_width_, kv_width_;
  Linear qkv_, out_;
  std::optional<HeadNorms> norms_;
  Activation projected_;    // [T, q + k + v]; rotated in place unless there are norms
  Activation mixed_;        // [T, q]
  Activation log_sum_exp_;  // [T, heads]
  Activation d_mixed_;      // [T, q]
  Activation d_projected_;  // [T, q + k + v]
};

}  // namespace strata::models
