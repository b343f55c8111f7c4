#pragma once

#include "models/layers/linear.h"
#include "models/layers/sublayer.h"

namespace strata::models {

inline ops::ActivationKind kind_of(MlpSpec::Activation activation) {
  return activation == MlpSpec::Activation::silu ? ops::ActivationKind::silu : ops::ActivationKind::gelu_tanh;
}

// y = residual + down(activation(up(x))), over this rank's part of the hidden width.
class Mlp final : public Sublayer {
 public:
  Mlp(const MlpSpec& spec, int64_t width, UnitGroups& groups, ActivationLayout& layout);

  double flops_per_token(int64_t /*sequence_length*/) const override {
    return up_.flops_per_token() + down_.flops_per_token();
  }

  void forward(const UnitContext& context, ConstTensor x, ConstTensor residual, Tensor y) const override;
  std::optional<TwoProducts> as_products(const UnitContext& context, ConstTensor x, Tensor y) const override;
  void restore_cheap(const UnitContext& context) const override;
  void backward_input(const UnitContext& context, ConstTensor dy, Tensor dx) const override;
  void backward_weights(const UnitContext& context, ConstTensor x, ConstTensor dy) const override;

 private:
  ops::ActivationKind kind_;
  Linear up_, down_;
  Activation raised_, d_raised_;        // [T, hidden], or [T, 2 * hidden] if gated
  Activation activated_, d_activated_;  // [T, hidden]; without a gate both gradients are one matrix
  ResultMaxima maxima_;
};

}  // namespace strata::models
