#pragma once

#include <span>
#include <string>
#include <vector>

#include "models/unit_groups.h"

namespace strata::models {

// A has the variance of PEFT's uniform values. B starts at zero, so the model starts unchanged.
Parameter lora_a_of(const std::string& module, int64_t rank, int64_t inputs);
Parameter lora_b_of(const std::string& module, int64_t rank, int64_t outputs);

// The LoRA adapters of modules that share an input, whose term is scale * (x A^T) B^T. One op multiplies by
// all the A, and one by all the B.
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

  // These two write the term, with zeros in the columns that have none, for the frozen product to add to.
  // With an empty `y`, the first only restores what the backward pass needs.
  void forward(const UnitContext& context, ConstTensor x, Tensor y) const;
  void backward_input(const UnitContext& context, ConstTensor dy, Tensor dx) const;
  void backward_weights(const UnitContext& context, ConstTensor x, ConstTensor dy) const;

  // The same two up to the narrow matrix. The caller launches the rest, which they return.
  ops::LoraExpand begin_forward(const UnitContext& context, ConstTensor x, Tensor y) const;
  ops::LoraExpand begin_backward_input(const UnitContext& context, ConstTensor dy, Tensor dx) const;

 private:
  struct Matrix {
    ParameterView view;
    Range wide;    // its columns of x or y
    Range narrow;  // and of `narrow_`
  };

  struct Products {
    ops::LoraShrink shrink;
    ops::LoraExpand expand;

    void zero_other_columns(const UnitContext& context) const;
    void begin(const UnitContext& context) const;
    void launch(const UnitContext& context) const;
  };

  static ops::LoraMatrices bind(const UnitContext& context, std::span<const Matrix> matrices, bool backward);
  Products forward_products(const UnitContext& context, ConstTensor x, Tensor y) const;
  Products backward_products(const UnitContext& context, ConstTensor dy, Tensor dx) const;

  float scale_ = 0;
  Matrix down_;                   // every A
  std::vector<Matrix> ups_;       // each B
  Activation narrow_, d_narrow_;  // [T, modules * rank]; both carry the scale
  Activation pending_narrow_;     // a copy, as backward_weights sees nothing that is kept
};

}  // namespace strata::models
