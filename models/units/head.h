#pragma once

#include "models/layers/norm.h"
#include "models/units/embedding.h"

namespace strata::models {

// The last norm, the logits and the loss. It takes a chunk of tokens at a time through logits, loss and both
// gradients, so the logits of a whole micro-batch never exist. Each rank has those of its part of the
// vocabulary. Tokens without a target are left out: see Batch.
class Head : public Unit {
 public:
  // Adds a parameter group to `model`, for the norm.
  Head(const NormSpec& norm, const Table& table, Model& model)
      : Head(norm, table, model, UnitGroups(model)) {}

  UnitCost cost(const BatchShape& shape) const override;

  // Gives whichever of loss, last_logits and d_input (with every gradient) the context binds.
  void forward(const UnitContext& context) const override;

 private:
  Head(const NormSpec& norm, const Table& table, Model& model, UnitGroups groups);

  Tensor logits(const UnitContext& context, int64_t tokens) const;
  ConstTensor input_of(const UnitContext& context, Range rows) const;
  void take_logits(const UnitContext& context, ConstTensor x, Tensor logits) const;
  void take_gradients(const UnitContext& context, ConstTensor x, Tensor d_logits, Tensor dx,
                      bool is_first_chunk) const;
  void score(const UnitContext& context, Tensor d_normed) const;
  void take_losses(const UnitContext& context, const ops::CrossEntropy& chunk) const;
  void predict(const UnitContext& context) const;

  int64_t classes_;
  float scale_, cap_;  // of the logits
  Table table_;
  Norm norm_;
  int norm_group_;
  ActivationLayout layout_;  // in the workspace, a chunk's logits and then its input follow it
  Activation normed_;        // [T, width]
  Activation d_normed_;      // for the whole of its gradient
  Activation losses_;        // [T, 1]
  Activation normalisers_;   // [ranks * T, 2], where the vocabulary is split
};

}  // namespace strata::models
