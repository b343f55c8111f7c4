#pragma once

#include <vector>

#include "models/unit_groups.h"
#include "strata/family.h"

namespace strata::models {

// A short causal convolution of each channel. The channels are sections, such as q, k and v, and a rank
// computes an equal part of each. Its weights are few, so every rank has them all, as it has a norm's.
class Convolution {
 public:
  Convolution(const ConvolutionSpec& spec, const std::vector<int64_t>& sections, bool silu,
              UnitGroups& groups, const TensorShare& share);

  int64_t channels() const { return runs_.back().columns.end(); }
  double flops_per_token() const { return 2.0 * static_cast<double>(channels() * weight_.columns); }

  // In generation: the last rows of x, at the start of UnitContext::cache.
  int64_t cache_bytes(DType dtype) const;

  void forward(const UnitContext& context, ConstTensor x, Tensor y) const;
  void backward(const UnitContext& context, ConstTensor x, ConstTensor dy, Tensor dx) const;

 private:
  struct Run {
    Range columns;   // of x and y
    Range channels;  // of the weights
  };

  bool silu_;
  ParameterView weight_, bias_;
  std::vector<Run> runs_;
};

}  // namespace strata::models
