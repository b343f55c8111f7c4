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
  // `outputs` has the width of each module, or of all together if there is only one name.
  Linear(const LinearSpec& spec, int64_t inputs, const std::vector<int64_t>& outputs, ParameterGroup& group);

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
