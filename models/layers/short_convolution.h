#pragma once

#include "models/layers/convolution.h"
#include "models/layers/linear.h"
#include "models/layers/sublayer.h"

namespace strata::models {

// y = residual + out(c * convolution(b * u)) over this rank's channels, where [b | c | u] = in(x).
class ShortConvolution final : public Sublayer {
 public:
  ShortConvolution(const ShortConvolutionSpec& spec, const BlockParts& parts);

  double flops_per_token(int64_t /*sequence_length*/) const override {
    return in_.flops_per_token() + convolution_.flops_per_token() + out_.flops_per_token();
  }
  int64_t cache_bytes(const BatchShape& shape) const override {
    return convolution_.cache_bytes(shape.dtype);
  }

  void forward(const UnitContext& context, ConstTensor x, ConstTensor residual, Tensor y) const override;
  void restore_cheap(const UnitContext& context) const override;
  void backward_input(const UnitContext& context, ConstTensor dy, Tensor dx) const override;
  void backward_weights(const UnitContext& context, ConstTensor x, ConstTensor dy) const override;

 private:
  enum Section : uint8_t { kB, kC, kU };

  Tensor section(Tensor joint, Section which) const {
    return joint.slice_columns(which * channels_, channels_);
  }

  Linear in_;
  Convolution convolution_;
  Linear out_;
  int64_t channels_;
  Activation projected_, d_projected_;  // [T, b + c + u]
  Activation product_, d_product_;      // b * u
  Activation convolved_, d_convolved_;  // the second is gated_'s gradient first
  Activation gated_;
};

}  // namespace strata::models
