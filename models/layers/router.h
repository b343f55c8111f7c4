#pragma once

#include "models/layers/sublayer.h"

namespace strata::models {

// Chooses and weighs each token's experts. Tensor-parallel ranks split its matrix by the inputs and sum the
// logits, so all of them choose alike.
class Router {
 public:
  // The router of that layer's experts. Declare it after them.
  static Router of_experts(const ExpertsSpec& spec, int64_t layer, const BlockParts& parts);

  // One sigmoid for each token, as the weight of a single expert.
  static Router gate(const LinearSpec& logit, const BlockParts& parts);

  double flops_per_token() const { return 2.0 * static_cast<double>(weight_.rows * weight_.columns); }

  // [Batch::exchanged_tokens, k], from `forward` on.
  ConstTensor experts(const UnitContext& context) const;
  ConstTensor weights(const UnitContext& context) const { return context[weights_]; }

  // Shaped likewise: where the caller puts this tensor-parallel rank's part of the weights' gradient.
  Tensor d_weights(const UnitContext& context) const { return context[d_weights_]; }

  void forward(const UnitContext& context, ConstTensor x) const;
  void backward_input(const UnitContext& context, Tensor dx) const;  // adds to dx
  void backward_weights(const UnitContext& context, ConstTensor x) const;

 private:
  Router(const RouterSpec& spec, int64_t experts, const BlockParts& parts);

  ops::RouterInputs inputs(const UnitContext& context, int64_t rows) const;

  ops::RouterPolicy policy_;
  float logit_scale_ = 1;
  Range loads_;
  ParameterView weight_, logit_bias_, expert_scale_, choice_bias_;
  ParameterView frequencies_;  // of the experts in the step before: their tokens, over all tokens
  Activation logits_, experts_, weights_, d_weights_, d_logits_;
};

}  // namespace strata::models
