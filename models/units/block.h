#pragma once

#include <string>
#include <vector>

#include "models/branch.h"
#include "models/layers/fp8_products.h"
#include "models/model.h"

namespace strata::models {

// Residual branches, one after another. The *stream* is the [T, width] matrix that each adds to.
class Block : public Unit {
 public:
  // Adds its parameter groups to `model`.
  Block(int64_t number, const std::vector<SkipRoute>& routes, Model& model);

  UnitCost cost(const BatchShape& shape) const override;
  void forward(const UnitContext& context) const override;
  void restore_cheap(const UnitContext& context) const override;
  void backward_input(const UnitContext& context) const override;
  void backward_weights(const UnitContext& context) const override;

 private:
  // Each activation is [T, width].
  struct PlacedBranch : Branch {
    bool changes_result() const { return after || scale != 1; }

    Activation body_input;
    Activation body_output, d_body_output;  // with a norm after it; the second with a scale too
    Activation stream, d_stream;            // after this branch, unless it is the last
  };

  // The call for the first piece takes all that precedes the experts, and that for the last all that follows.
  bool does_start_of(size_t branch, const UnitContext& context) const {
    return context.piece == (branch <= with_experts_ ? 0 : pieces_ - 1);
  }
  bool does_end_of(size_t branch, const UnitContext& context) const {
    return context.piece == (branch < with_experts_ ? 0 : pieces_ - 1);
  }
  bool runs(size_t branch, const UnitContext& context) const {
    return branch == with_experts_ || does_start_of(branch, context);
  }

  ConstTensor stream_before(const UnitContext& context, size_t branch) const;
  ConstTensor d_stream_after(const UnitContext& context, size_t branch) const;  // whole
  void restore_body_input(const UnitContext& context, size_t branch) const;
  void start_branch(UnitContext& context, size_t branch) const;
  void normalise(const UnitContext& context, size_t branch, Tensor held) const;
  void start_backward(const UnitContext& context) const;
  void take_d_output(const UnitContext& context) const;
  void forward_branch(UnitContext& context, size_t branch) const;
  void backward_branch(UnitContext& context, size_t branch) const;

  std::string name_;
  int64_t width_;
  ActivationLayout layout_;
  Skips skips_;
  ResultMaxima maxima_{layout_};  // of what the norms before the branches write
  std::vector<PlacedBranch> branches_;
  size_t with_experts_ = 0;  // that branch, if there is one
  int pieces_ = 1;
  ParameterView output_scale_;
  Activation partial_;  // for the whole of what the rank holds a part of
  Activation
      d_output_;  // the whole gradient of the last branch's stream, unless the block is given just that
  std::vector<int> groups_;
};

}  // namespace strata::models
