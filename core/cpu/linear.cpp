#include "core/cpu/kernels.h"
#include "core/cpu/product.h"

namespace strata::cpu {

void run(const ops::Linear& op, const Workers& workers) {
  multiply({.a = op.x,
            .b = op.weight,
            .b_transposed = true,
            .bias = op.bias,
            .addend = op.residual,
            .c = op.y,
            .quantized_b = {op.quantized}},
           workers);
}

void run(const ops::LinearBackwardInput& op, const Workers& workers) {
  multiply({.a = op.dy,
            .b = op.weight,
            .addend = op.accumulate ? op.dx : Tensor{},
            .c = op.dx,
            .quantized_b = {op.quantized}},
           workers);
}

void run(const ops::LinearBackwardWeights& op, const Workers& workers) {
  const Tensor addend = op.accumulate ? op.dweight : Tensor{};
  multiply({.a = op.dy, .a_transposed = true, .b = op.x, .addend = addend, .c = op.dweight}, workers);
  if (!op.dbias.empty()) sum_columns(op.dy, op.dbias, op.accumulate, workers);
}

void run(const ops::LoraShrink& op, const Workers& workers) {
  for (const auto& [weight, wide, narrow] : op.matrices.all()) {
    multiply({.a = op.x.slice_columns(wide),
              .b = weight,
              .b_transposed = !op.matrices.backward,
              .c = op.narrow.slice_columns(narrow)},
             workers);
  }
  run(ops::Scale{op.scale, op.narrow}, workers);
  if (!op.copy.y.empty()) run(op.copy, workers);
}

void run(const ops::LoraExpand& op, const Workers& workers) {
  for (const auto& [weight, wide, narrow] : op.matrices.all()) {
    multiply({.a = op.narrow.slice_columns(narrow),
              .b = weight,
              .b_transposed = !op.matrices.backward,
              .c = op.y.slice_columns(wide)},
             workers);
  }
}

int64_t scratch_bytes(const ops::Linear& op, int threads) {
  return product_scratch_bytes(op.y.dtype, threads);
}

int64_t scratch_bytes(const ops::LinearBackwardInput& op, int threads) {
  return product_scratch_bytes(op.dx.dtype, threads);
}

int64_t scratch_bytes(const ops::LinearBackwardWeights& op, int threads) {
  return product_scratch_bytes(op.dweight.dtype, threads);
}

int64_t scratch_bytes(const ops::LoraShrink& op, int threads) {
  return product_scratch_bytes(op.narrow.dtype, threads);
}

int64_t scratch_bytes(const ops::LoraExpand& op, int threads) {
  return product_scratch_bytes(op.y.dtype, threads);
}

}  // namespace strata::cpu
