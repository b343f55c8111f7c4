#pragma once

#include <string>
#include <vector>

#include "models/unit.h"

namespace strata {

struct LinearSpec {
  std::vector<std::string> names;  // modules of the same input, computed as one: {"...q_proj", "...k_proj"}
  bool bias = false;
  float deviation = 0;
  bool stored_transposed = false;
};

// y = x W^T + b, with parameters in its unit's first group.
class Linear {
 public:
  // Each rank has a part of each of `outputs`, which are the modules or, with one name, the sections of one.
  static Linear split_by_outputs(const LinearSpec& spec, int64_t inputs, const std::vector<int64_t>& outputs,
                                 const TensorShare& share, ParameterGroup& group);

  // Each rank takes a part of the inputs, and gives a partial result. Only the first has the bias.
  static Linear split_by_inputs(const LinearSpec& spec, int64_t inputs, int64_t outputs,
                                const TensorShare& share, ParameterGroup& group);

  int64_t inputs() const { return weight_.columns; }
  int64_t outputs() const { return weight_.rows; }
  double flops_per_token() const { return 2.0 * static_cast<double>(weight_.rows * weight_.columns); }

  void forward(const UnitContext& context, ConstTensor x, Tensor y, ConstTensor residual = {}) const;
  void backward_input(const UnitContext& context, ConstTensor dy, Tensor dx) const;
  void backward_weights(const UnitContext& context, ConstTensor x, ConstTensor dy) const;

  // `forward` and `backward_input`, with the activation that reads their result: see Stream::launch_pair.
  void forward_into(const UnitContext& context, ConstTensor x, Tensor y, const Op& activation) const;
  void backward_into(const UnitContext& context, ConstTensor dy, Tensor dx, const Op& activation) const;

 private:
  Slot weight_, bias_;
};

}  // namespace strata
