#pragma once

#include <string>
#include <vector>

#include "models/layers/held_experts.h"
#include "models/unit_groups.h"

namespace strata::models {

// One of the two matrices of a rank's experts, with its biases and its LoRA adapters.
class ExpertLinear {
 public:
  // Some rows of the experts of UnitContext::piece.
  struct Round {
    const UnitContext& context;
    Stream& stream;
    ops::ExpertRows rows;
    Tensor narrow, d_narrow;  // room for LoRA: matrices of rows, as wide as its largest rank
    bool is_first = true;     // of those of its call
  };

  // A matrix of rows, or one of tokens from which the rows are gathered.
  struct Operand {
    ConstTensor matrix;
    bool gathers = false;
  };

  // `module` is gate_up_proj or down_proj.
  ExpertLinear(const ExpertsSpec& spec, const std::string& module, int64_t outputs, int64_t inputs,
               const HeldExperts& held, UnitGroups& groups);

  int64_t lora_rank() const { return rank_; }
  double flops_per_row() const {
    return 2.0 * static_cast<double>(outputs_ * inputs_ + rank_ * (outputs_ + inputs_));
  }
  double frozen_flops_per_row() const;
  ConstTensor bias(const UnitContext& context) const { return context.weight(pieces_[context.piece].bias); }

  // These two launch the adapters' term, and return the product that adds to it, for the caller to launch.
  ops::GroupedLinear forward(const Round& round, Operand x, Tensor y) const;
  ops::GroupedLinear backward_input(const Round& round, Operand dy, Tensor dx) const;

  // Follows backward_input. `weights` multiply the rows of dy, in the biases' gradient.
  void backward_weights(const Round& round, Operand x, Operand dy, ConstTensor weights = {}) const;

 private:
  struct Views {
    ParameterView weight, bias, lora_a, lora_b;
  };

  Tensor to_rank(Tensor narrow) const { return narrow.slice_columns(0, rank_); }
  void shrink(const Round& round, Operand x) const;

  int64_t outputs_, inputs_, rank_ = 0;
  float scale_ = 0;
  std::vector<Views> pieces_;
};

}  // namespace strata::models
