#pragma once

#include <string>
#include <vector>

#include "models/unit_groups.h"

namespace strata::models {

// The LoRA adapters of modules that share an input: y += scale * (x A^T) B^T, with one product for all the A.
//
// Tensor-parallel ranks split A by its columns and B by its rows, however the frozen matrix is split. So no
// rank repeats another's weights, and all that they exchange is the narrow matrix between the two products.
class Adapters {
 public:
  // Rows of a module's matrix that this rank adapts. A module may have several sections, one after another.
  struct Section {
    std::string module;
    int64_t outputs = 0;  // of the whole module
    Range rows;           // among those
    Range columns;        // of y, with room for the rows
  };

  Adapters() = default;

  // `columns` is where the rank's part of the modules' `inputs` lies in x, with room for it.
  Adapters(const std::vector<Section>& sections, int64_t inputs, Range columns, UnitGroups& groups,
           ActivationLayout& layout);

  bool empty() const { return ups_.empty(); }
  double flops_per_token() const;

  // With an empty `y`, only restores what the backward pass needs.
  void forward(const UnitContext& context, ConstTensor x, Tensor y) const;
  void backward_input(const UnitContext& context, ConstTensor dy, Tensor dx) const;  // adds to dx
  void backward_weights(const UnitContext& context, ConstTensor x, ConstTensor dy) const;

 private:
  struct Up {
    ParameterView matrix;  // B
    Range narrow;          // its columns of `narrow_`
    Range columns;         // of y
    bool follows = false;  // another section of its module
  };

  // Turns each rank's partial result into the scaled sum.
  void complete(const UnitContext& context, Tensor narrow) const;

  float scale_ = 0;
  Range columns_;       // of x
  ParameterView down_;  // every A
  std::vector<Up> ups_;
  Activation narrow_, d_narrow_;  // [T, modules * rank]; both carry the scale
  Activation pending_narrow_;     // a copy, as backward_weights sees nothing that is kept
};

}  // namespace strata::models
