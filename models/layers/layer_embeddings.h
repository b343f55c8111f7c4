#pragma once

// Per-layer embeddings: see LayerEmbeddingsSpec. Their table is larger than the rest of its model, so each
// block has its own columns of it, which are placed, offloaded and updated with the block's matrices.

#include "models/layers/linear.h"
#include "models/layers/norm.h"
#include "models/layers/sublayer.h"

namespace strata::models {

// norm(projection(x)) for all layers, which skips to them. It is the first branch of the first block, where x
// is the embedding, and adds nothing to the stream.
class LayerProjection final : public Sublayer {
 public:
  LayerProjection(const LayerEmbeddingsSpec& spec, const BlockParts& parts);

  double flops_per_token(int64_t /*sequence_length*/) const override { return projection_.flops_per_token(); }

  void forward(const UnitContext& context, ConstTensor x, ConstTensor residual, Tensor y) const override;
  void restore_cheap(const UnitContext& context) const override;
  void backward_input(const UnitContext& context, ConstTensor dy, Tensor dx) const override;
  void backward_weights(const UnitContext& context, ConstTensor x, ConstTensor dy) const override;

 private:
  Linear projection_;
  SplitNorm norm_;
  Skip result_;
  Activation projected_, normed_, d_projected_;  // [T, the rank's part of layers * width]
};

// y = residual + out(activation(gate(x)) * the block's embedding), over this rank's part of its width.
class LayerInput final : public Sublayer {
 public:
  LayerInput(const LayerInputSpec& spec, const LayerEmbeddingsSpec& all, int64_t block,
             const BlockParts& parts);

  double flops_per_token(int64_t /*sequence_length*/) const override {
    return gate_.flops_per_token() + out_.flops_per_token();
  }

  void forward(const UnitContext& context, ConstTensor x, ConstTensor residual, Tensor y) const override;
  void restore_cheap(const UnitContext& context) const override;
  void backward_input(const UnitContext& context, ConstTensor dy, Tensor dx) const override;
  void backward_weights(const UnitContext& context, ConstTensor x, ConstTensor dy) const override;

 private:
  ops::ActivationKind kind_;
  float table_scale_;
  int32_t padding_id_;
  ParameterView table_;
  Skip projected_;
  Linear gate_, out_;
  Activation embedding_, d_embedding_;  // the second ends as the gradient of the table's rows
  Activation raised_, d_raised_;
  Activation gated_;
};

}  // namespace strata::models
