#pragma once

// The sublayers that have experts.

#include <optional>

#include "models/layers/mlp.h"
#include "models/layers/norm.h"
#include "models/layers/routed_experts.h"

namespace strata::models {

// y = residual + experts(x) + sigmoid(gate(x)) * shared(x). The shared expert and its gate are optional.
class Mixture final : public Sublayer {
 public:
  Mixture(const BlockSpec& spec, int64_t layer, const BlockParts& parts);

  double flops_per_token(int64_t sequence_length) const override;
  std::optional<Experts> experts() const override {
    return Experts{experts_.pieces(), experts_.frozen_flops_per_token(), x_};
  }

  void forward(const UnitContext& context, ConstTensor x, ConstTensor residual, Tensor y) const override;
  void restore_cheap(const UnitContext& context) const override;
  void backward_input(const UnitContext& context, ConstTensor dy, Tensor dx) const override;
  void backward_weights(const UnitContext& context, ConstTensor x, ConstTensor dy) const override;

 private:
  void add_shared(const UnitContext& context, ConstTensor x, Tensor y) const;

  RoutedExperts experts_;
  std::optional<Mlp> shared_;
  std::optional<Router> gate_;
  Router router_;
  Activation x_;
  Activation term_;                 // the shared expert's part of y, or of dx
  Activation ungated_, d_ungated_;  // its result, with a gate
};

// Gemma 4's: y = residual + norm(mlp(norm(x))) + norm(experts(norm(x))), and the router has a norm too.
class NormedMixture final : public Sublayer {
 public:
  NormedMixture(const BlockSpec& spec, int64_t layer, const BlockParts& parts);

  double flops_per_token(int64_t sequence_length) const override {
    return mlp_.flops_per_token(sequence_length) + experts_.flops_per_token() + router_.flops_per_token();
  }
  std::optional<Experts> experts() const override {
    return Experts{experts_.pieces(), experts_.frozen_flops_per_token(), x_};
  }

  void forward(const UnitContext& context, ConstTensor x, ConstTensor residual, Tensor y) const override;
  void restore_cheap(const UnitContext& context) const override;
  void backward_input(const UnitContext& context, ConstTensor dy, Tensor dx) const override;
  void backward_weights(const UnitContext& context, ConstTensor x, ConstTensor dy) const override;

 private:
  // One of the two terms. Each activation is [T, width].
  struct Path {
    Path(const NormSpec& first, const NormSpec& last, Region of_gradient, const BlockParts& parts);

    Norm before, after;
    Activation input, result, d_result;
  };

  void normalise(const UnitContext& context) const;
  static void take_d_result(const UnitContext& context, const Path& path, ConstTensor dy);

  Path dense_, routed_;
  Norm router_norm_;
  Mlp mlp_;
  RoutedExperts experts_;
  Router router_;
  Activation x_, router_input_, term_;
};

}  // namespace strata::models
