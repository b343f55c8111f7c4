#pragma once

#include "models/layers/convolution.h"
#include "models/layers/linear.h"
#include "models/layers/norm.h"
#include "models/layers/sublayer.h"

namespace strata::models {

// y = residual + out(silu(z) * norm(delta_rule(q, k, v, a, b))) over this rank's heads, where
// [qkv | z | b | a] = in(x) and [q | k | v] = silu(convolution(qkv)). See ops::GatedDelta for the rule.
class GatedDeltaNet final : public Sublayer {
 public:
  GatedDeltaNet(const GatedDeltaSpec& spec, const BlockParts& parts);

  double flops_per_token(int64_t /*sequence_length*/) const override {
    return in_.flops_per_token() + convolution_.flops_per_token() + shape_.flops_per_token() +
           out_.flops_per_token();
  }
  int64_t cache_bytes(const BatchShape& shape) const override {
    return convolution_.cache_bytes(shape.dtype) + v_width_ * shape_.key_size * size_of(DType::f32);
  }

  void forward(const UnitContext& context, ConstTensor x, ConstTensor residual, Tensor y) const override;
  void restore_cheap(const UnitContext& context) const override;
  void backward_input(const UnitContext& context, ConstTensor dy, Tensor dx) const override;
  void backward_weights(const UnitContext& context, ConstTensor x, ConstTensor dy) const override;

 private:
  // The columns of a projection, of its convolution, or of their gradients.
  struct Sections {
    Tensor qkv, z, b, a;
    Tensor q, k, v;
  };

  Sections sections(Tensor projected, Tensor convolved) const;
  ops::DeltaInputs rule_inputs(const UnitContext& context) const;
  void norm_and_gate(const UnitContext& context) const;

  ops::DeltaShape shape_;
  Range heads_;  // the rank's value heads
  int64_t k_width_, v_width_;
  Linear in_;
  Convolution convolution_;
  ParameterView a_log_, dt_bias_;  // of all ranks' heads
  Norm norm_;
  Linear out_;
  Activation projected_, d_projected_;  // [T, q + k + v + z + b + a]
  Activation convolved_, d_convolved_;  // [T, q + k + v]
  Activation mixed_, normed_, gated_;   // [T, v]
  Activation d_mixed_;                  // the gradient of each of those three in turn
};

}  // namespace strata::models
