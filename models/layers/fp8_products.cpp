// cuBLASLt wants both factors with the summed dimension along their rows, so each operand has two forms:
//
//   forward          y  = x W^T          casts x and W
//   backward_input   dx = dy (W^T)^T     casts W^T, and dy in both forms
//   backward_weights dW = dy^T (x^T)^T   casts x^T
//
// x and W stay in bf16 from one pass to the next, and only their scales are kept.

#include "models/layers/fp8_products.h"

namespace strata::models {
namespace {

constexpr DType kOfValues = DType::e4m3, kOfGradients = DType::e5m2;

std::byte* address_of(const Fp8Activation& activation, const ActivationLayout& layout,
                      const UnitContext& context) {
  return context.regions[static_cast<int>(activation.region)] +
         layout.offset_of(activation, context.shape.tokens, context.shape.dtype);
}

// Finds the scale too, from the maxima that x's producer has left, or else from those in `room`.
void scale_and_cast(const UnitContext& context, ops::Fp8Cast cast, Tensor room) {
  const ops::RowMaxima& known = context.known_maxima;
  const bool is_known = known.x.data == cast.x.data && known.x.elements() == cast.x.elements();
  if (!is_known) context.launch(ops::RowMaxima{cast.x, room});
  cast.maxima = is_known ? known.maxima : room;
  context.launch(cast);
}

}  // namespace

// Deals out the part of the workspace that all layers share, for one product.
struct Fp8Products::Factors {
  Factors(const ActivationLayout& layout, const UnitContext& context)
      : next(address_of(layout.fp8_factors(), layout, context)) {}

  Tensor take(DType dtype, int64_t rows, int64_t columns) {
    const Tensor taken = Tensor::matrix(next, dtype, rows, columns);
    next += taken.extent_bytes();
    return taken;
  }
  Tensor take_maxima(const ConstTensor& x) { return take(DType::f32, 1, x.rows); }

  std::byte* next;
};

Fp8Products::Fp8Products(int64_t inputs, int64_t outputs, bool is_trained, ActivationLayout& layout)
    : layout_(&layout), is_trained_(is_trained) {
  constexpr int64_t kFloat = size_of(DType::f32);
  x_scale_ = layout.declare_fp8(Region::kept, {.fixed = kFloat});
  weight_scale_ = layout.declare_fp8(Region::kept, {.fixed = kFloat});
  dy_scale_ = layout.declare_fp8(Region::pending, {.fixed = kFloat});
  layout.reserve_fp8_factors({std::max(inputs, outputs) + kFloat, outputs * (inputs + kFloat)});
  if (!is_trained) return;
  pending_x_scale_ = layout.declare_fp8(Region::pending, {.fixed = kFloat});
  transposed_dy_ = layout.declare_fp8(Region::pending, {.per_token = outputs});
}

Tensor Fp8Products::scale_at(const UnitContext& context, const Fp8Activation& scale) const {
  return Tensor::vector(address_of(scale, *layout_, context), DType::f32, 1);
}

Tensor Fp8Products::transposed_dy(const UnitContext& context, int64_t outputs) const {
  if (!is_trained_) return {};
  return Tensor::matrix(address_of(transposed_dy_, *layout_, context), kOfGradients, outputs,
                        context.batch.tokens());
}

void Fp8Products::launch(const UnitContext& context, const ops::Linear& op) const {
  if (!are_used(context)) return op.y.empty() ? void() : context.launch(op);
  Factors room(*layout_, context);
  const auto factor = [&](const ConstTensor& x) {
    return op.y.empty() ? Tensor() : room.take(kOfValues, x.rows, x.columns);
  };
  const Tensor x = factor(op.x), x_scale = scale_at(context, x_scale_);
  const Tensor weight = factor(op.weight), weight_scale = scale_at(context, weight_scale_);
  scale_and_cast(
      context,
      {.x = op.x, .to = kOfValues, .real_rows = context.batch.real_tokens, .inverse_scale = x_scale, .y = x},
      room.take_maxima(op.x));
  scale_and_cast(context, {.x = op.weight, .to = kOfValues, .inverse_scale = weight_scale, .y = weight},
                 room.take_maxima(op.weight));
  if (!op.y.empty())
    context.launch(ops::Fp8Product{x, x_scale, weight, weight_scale, op.bias, op.residual, op.y});
}

void Fp8Products::launch(const UnitContext& context, const ops::LinearBackwardInput& op) const {
  if (!are_used(context)) return context.launch(op);
  Factors room(*layout_, context);
  const Tensor dy = room.take(kOfGradients, op.dy.rows, op.dy.columns),
               dy_scale = scale_at(context, dy_scale_);
  const Tensor weight = room.take(kOfValues, op.weight.columns, op.weight.rows),
               weight_scale = scale_at(context, weight_scale_);
  scale_and_cast(context,
                 {.x = op.dy,
                  .to = kOfGradients,
                  .real_rows = context.batch.real_tokens,
                  .inverse_scale = dy_scale,
                  .y = dy,
                  .transposed = transposed_dy(context, op.dy.columns)},
                 room.take_maxima(op.dy));
  context.launch(
      ops::Fp8Cast{.x = op.weight, .to = kOfValues, .inverse_scale = weight_scale, .transposed = weight});
  context.launch(
      ops::Fp8Product{dy, dy_scale, weight, weight_scale, {}, op.accumulate ? op.dx : Tensor(), op.dx});
  // backward_weights sees nothing that is kept.
  if (is_trained_)
    context.launch(ops::Convert{scale_at(context, x_scale_), scale_at(context, pending_x_scale_)});
}

void Fp8Products::launch(const UnitContext& context, const ops::LinearBackwardWeights& op) const {
  if (!are_used(context)) return context.launch(op);
  const Tensor x = Factors(*layout_, context).take(kOfValues, op.x.columns, op.x.rows),
               x_scale = scale_at(context, pending_x_scale_);
  context.launch(ops::Fp8Cast{.x = op.x,
                              .to = kOfValues,
                              .real_rows = context.batch.real_tokens,
                              .inverse_scale = x_scale,
                              .transposed = x});
  context.launch(ops::Fp8Product{transposed_dy(context, op.dy.columns),
                                 scale_at(context, dy_scale_),
                                 x,
                                 x_scale,
                                 {},
                                 op.accumulate ? op.dweight : Tensor(),
                                 op.dweight});
  if (!op.dbias.empty()) context.launch(ops::SumColumns{op.dy, op.dbias, op.accumulate});
}

void ResultMaxima::launch(UnitContext& context, const Op& op, ConstTensor result) const {
  context.known_maxima = {result,
                          Tensor::vector(address_of(maxima_, layout_, context), DType::f32, result.rows)};
  context.stream->launch_pair(op, context.known_maxima);
}

}  // namespace strata::models
