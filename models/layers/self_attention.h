#pragma once

#include <optional>

#include "models/layers/attention_heads.h"
#include "models/layers/attention_input.h"
#include "models/layers/linear.h"
#include "models/layers/sublayer.h"

namespace strata::models {

// y = residual + out(sigmoid(gate) * attention(q, k, v)) over this rank's heads, where [gate | q | k | v] =
// qkv(x). The gate is optional, and k and v may be an earlier block's.
class SelfAttention final : public Sublayer {
 public:
  SelfAttention(const AttentionSpec& spec, const BlockParts& parts);

  double flops_per_token(int64_t sequence_length) const override;
  int64_t cache_bytes(const BatchShape& shape) const override { return key_cache_bytes(shape_, shape); }

  void forward(const UnitContext& context, ConstTensor x, ConstTensor residual, Tensor y) const override;
  void restore_cheap(const UnitContext& context) const override;
  void backward_input(const UnitContext& context, ConstTensor dy, Tensor dx) const override;
  void backward_weights(const UnitContext& context, ConstTensor x, ConstTensor dy) const override;

 private:
  struct SharedKeys {
    Skip k, v;
  };
  struct Heads {
    ConstTensor q, k, v;
  };

  void declare_inputs(const AttentionSpec& spec, const BlockParts& parts);
  Heads heads(const UnitContext& context) const;
  ops::Attention attention_op(const UnitContext& context) const;
  void attend(const UnitContext& context) const;  // from projected_ to mixed_
  void apply_gate(const UnitContext& context) const;
  void backward_inputs(const UnitContext& context, Tensor dk, Tensor dv) const;

  ops::AttentionShape shape_;
  int64_t q_width_, kv_width_, gate_width_;
  Linear qkv_, out_;
  AttentionInput q_, k_, v_;  // where one RoPE is all that q and k need, the first takes both
  ParameterView sinks_;       // of all ranks' heads
  Range own_heads_;
  std::optional<SharedKeys> borrowed_, lent_;
  Activation projected_, d_projected_;  // [T, gate + q + k + v]
  Activation mixed_, d_mixed_;          // [T, q]
  Activation gated_;                    // [T, q]; without a gate it is mixed_
  Activation log_sum_exp_;              // [T, heads]
  std::optional<Activation> dk_, dv_;   // [T, k], where they are not columns of d_projected_
};

}  // namespace strata::models
