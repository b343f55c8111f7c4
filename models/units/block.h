#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "models/layers/norm.h"
#include "models/layers/sublayer.h"
#include "models/model.h"

namespace strata::models {

// Residual branches, one after another. The *stream* is the [T, width] matrix that each adds to.
class Block : public Unit {
 public:
  // Adds its parameter groups to `model`.
  Block(std::string name, const std::vector<BranchSpec>& branches, Model& model);

  UnitCost cost(const BatchShape& shape) const override;
  void forward(const UnitContext& context) const override;
  void restore_cheap(const UnitContext& context) const override;
  void backward_input(const UnitContext& context) const override;
  void backward_weights(const UnitContext& context) const override;

 private:
  // Each activation is [T, width].
  struct Branch {
    std::optional<Norm> before;
    std::unique_ptr<Sublayer> body;
    std::optional<Norm> after;
    Activation body_input;
    Activation body_output, d_body_output;  // with a norm after it
    Activation stream, d_stream;            // after this branch, unless it is the last
  };

  ConstTensor stream_before(const UnitContext& context, size_t branch) const;
  ConstTensor d_stream_after(const UnitContext& context, size_t branch) const;  // whole
  void restore_body_input(const UnitContext& context, size_t branch) const;
  void normalise(const UnitContext& context, size_t branch, Tensor held) const;
  void forward_branch(const UnitContext& context, size_t branch) const;
  void backward_branch(const UnitContext& context, size_t branch) const;

  std::string name_;
  int64_t width_;
  ActivationLayout layout_;
  std::vector<Branch> branches_;
  Activation partial_, d_output_;  // for the whole of what the rank holds a part of
  std::vector<int> groups_;
};

}  // namespace strata::models
