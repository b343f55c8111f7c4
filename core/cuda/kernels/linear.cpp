#include <algorithm>

#include "core/cuda/blas.h"
#include "core/cuda/kernels/kernels.h"

namespace strata::cuda {
namespace {

// The workspace has one size however large the scratch is, since its size affects the algorithm.
void multiply(const Product& product, const LaunchContext& context) {
  context.blas.multiply(product,
                        ScratchSpace(context.scratch).take_bytes(Blas::workspace_bytes(context.gpu)));
}

int64_t product_scratch_bytes(const Gpu& gpu) {
  return ScratchSpace::cost(Blas::workspace_bytes(gpu));
}

}  // namespace

void run(const ops::Linear& op, const LaunchContext& context) {
  multiply({.a = op.x, .b = op.weight, .transpose_b = true, .c = op.residual, .bias = op.bias, .d = op.y},
           context);
}

void run(const ops::LinearBackwardInput& op, const LaunchContext& context) {
  multiply({.a = op.dy, .b = op.weight, .c = op.accumulate ? op.dx : Tensor{}, .d = op.dx}, context);
}

void run(const ops::LinearBackwardWeights& op, const LaunchContext& context) {
  if (!op.dbias.empty())
    sum_columns(op.dy, op.dbias, {}, op.accumulate, ScratchSpace(context.scratch), context.stream);
  const Tensor earlier = op.accumulate ? op.dweight : Tensor{};
  multiply({.a = op.dy, .transpose_a = true, .b = op.x, .c = earlier, .d = op.dweight}, context);
}

void run(const ops::LoraShrink& op, const LaunchContext& context) {
  if (launch_lora(op, context)) return;
  for (const auto& [weight, wide, narrow] : op.matrices.all()) {
    multiply({.a = op.x.slice_columns(wide),
              .b = weight,
              .transpose_b = !op.matrices.backward,
              .d = op.narrow.slice_columns(narrow),
              .scale = op.scale},
             context);
  }
  if (!op.copy.y.empty()) run(op.copy, context);
}

void run(const ops::LoraExpand& op, const LaunchContext& context) {
  if (launch_lora(op, context)) return;
  for (const auto& [weight, wide, narrow] : op.matrices.all()) {
    multiply({.a = op.narrow.slice_columns(narrow),
              .b = weight,
              .transpose_b = !op.matrices.backward,
              .d = op.y.slice_columns(wide)},
             context);
  }
}

int64_t scratch_bytes(const ops::Linear& /*op*/, const Gpu& gpu) {
  return product_scratch_bytes(gpu);
}

int64_t scratch_bytes(const ops::LinearBackwardInput& /*op*/, const Gpu& gpu) {
  return product_scratch_bytes(gpu);
}

int64_t scratch_bytes(const ops::LinearBackwardWeights& op, const Gpu& gpu) {
  const int64_t for_bias = op.dbias.empty() ? 0 : sum_columns_scratch_bytes(op.dy.rows, op.dy.columns);
  return std::max(product_scratch_bytes(gpu), for_bias);
}

int64_t scratch_bytes(const ops::LoraShrink& /*op*/, const Gpu& gpu) {
  return product_scratch_bytes(gpu);
}

int64_t scratch_bytes(const ops::LoraExpand& /*op*/, const Gpu& gpu) {
  return product_scratch_bytes(gpu);
}

}  // namespace strata::cuda
