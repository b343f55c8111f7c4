#include "core/cpu/kernels.h"
#include "core/cpu/product.h"

namespace strata::cpu {
namespace {

void compute(const Product& product, const Workers& workers, NativeProducts& native) {
  if (!native.multiply(product, workers)) multiply(product, workers);
}

}  // namespace

void run(const ops::Linear& op, const Workers& workers, NativeProducts& native) {
  compute(
      {.a = op.x, .b = op.weight, .b_transposed = true, .bias = op.bias, .addend = op.residual, .c = op.y},
      workers, native);
}

void run(const ops::LinearBackwardInput& op, const Workers& workers, NativeProducts& native) {
  compute({.a = op.dy, .b = op.weight, .c = op.dx}, workers, native);
}

void run(const ops::LinearBackwardWeights& op, const Workers& workers, NativeProducts& native) {
  const Tensor addend = op.accumulate ? op.dweight : Tensor{};
  compute({.a = op.dy, .a_transposed = true, .b = op.x, .addend = addend, .c = op.dweight}, workers, native);
  if (!op.dbias.empty()) sum_columns(op.dy, op.dbias, op.accumulate, workers);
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

}  // namespace strata::cpu
