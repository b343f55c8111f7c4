#pragma once

#include "models/unit.h"

namespace strata::models {

// The three products of one matrix. Each is launched as it is, unless the job's products are in FP8. Then
// this casts its operands, and launches an ops::Fp8Product in its place.
class Fp8Products {
 public:
  Fp8Products() = default;  // for a matrix that stays in the working dtype

  // Both sizes are multiples of kFp8Multiple. Keeps a reference to `layout`.
  Fp8Products(int64_t inputs, int64_t outputs, bool is_trained, ActivationLayout& layout);

  bool are_used(const UnitContext& context) const { return layout_ != nullptr && context.shape.fp8_products; }

  // With an empty `y`, only restores the scales.
  void launch(const UnitContext& context, const ops::Linear& op) const;
  void launch(const UnitContext& context, const ops::LinearBackwardInput& op) const;

  // Its dy is that of the LinearBackwardInput, which has cast it.
  void launch(const UnitContext& context, const ops::LinearBackwardWeights& op) const;

 private:
  struct Factors;

  Tensor scale_at(const UnitContext& context, const Fp8Activation& scale) const;
  Tensor transposed_dy(const UnitContext& context, int64_t outputs) const;

  const ActivationLayout* layout_ = nullptr;
  bool is_trained_ = false;
  Fp8Activation x_scale_, weight_scale_;                      // kept
  Fp8Activation dy_scale_, pending_x_scale_, transposed_dy_;  // pending
};

// Has a norm or an activation find the maxima of the matrix that it writes, which spares the product that
// reads it a pass over memory.
class ResultMaxima {
 public:
  // Keeps a reference to `layout`.
  explicit ResultMaxima(ActivationLayout& layout)
      : layout_(layout), maxima_(layout.declare_fp8(Region::workspace, {.per_token = size_of(DType::f32)})) {}

  // Launches `op`, and notes the maxima in `context`. Nothing may change `result` while they are there.
  void launch(UnitContext& context, const Op& op, ConstTensor result) const;

 private:
  const ActivationLayout& layout_;
  Fp8Activation maxima_;
};

}  // namespace strata::models
