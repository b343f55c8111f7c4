#pragma once

#include <optional>

#include "models/layers/norm.h"
#include "models/layers/rope.h"

namespace strata::models {

// The way of q, k or v from its columns of the projection to attention: a norm and then RoPE, each optional.
// Without a norm it stays where it is.
class AttentionInput {
 public:
  AttentionInput() = default;
  AttentionInput(Range columns, const std::optional<Rope>& rope) : columns_(columns), rope_(rope) {}

  // Of each head, or of all the heads of all ranks as one vector.
  void add_norm(const Norm& norm, bool spans_heads, ActivationLayout& layout);

  Range columns() const { return columns_; }

  // The first changes the projection, so it is called once for each product. The second restores what is
  // cheap.
  void rotate_in_place(const UnitContext& context, Tensor projected) const;
  void normalise(const UnitContext& context, ConstTensor projected) const;
  ConstTensor result(const UnitContext& context, ConstTensor projected) const;

  // Turns `gradient` from the result's into that of the projection's columns.
  void backward(const UnitContext& context, ConstTensor projected, Tensor gradient) const;

 private:
  Range columns_;
  std::optional<Rope> rope_;
  std::optional<Norm> head_norm_;
  std::optional<SplitNorm> spanning_norm_;
  std::optional<Activation> normed_;
};

}  // namespace strata::models
