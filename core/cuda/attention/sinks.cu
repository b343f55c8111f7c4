#include "core/cuda/attention/sinks.h"

#include "core/cuda/kernels/kernels.h"
#include "core/cuda/launch.cuh"
#include "core/cuda/pack.cuh"
#include "core/cuda/reduce.cuh"

namespace strata::cuda {
namespace {

constexpr int kWarpsPerBlock = 8;

// A sink has no value, so each query adds -(the sink's probability) (dy . y) to its gradient.
// terms: [T, heads]. A warp for each.
template <typename T>
__global__ void sink_terms_kernel(View<const T> y, View<const T> dy, View<const float> log_sum_exp,
                                  View<const T> sinks, View<float> terms) {
  const int64_t index = int64_t{blockIdx.x} * kWarpsPerBlock + threadIdx.x / kWarpSize;
  const int64_t token = index / terms.columns, head = index % terms.columns, size = y.columns / terms.columns;
  if (token >= terms.rows) return;
  float dot = 0;
  for (int64_t i = head * size + threadIdx.x % kWarpSize; i < (head + 1) * size; i += kWarpSize)
    dot += static_cast<float>(y.row(token)[i]) * static_cast<float>(dy.row(token)[i]);
  dot = warp_reduce(dot, Add());
  if (threadIdx.x % kWarpSize == 0)
    terms.row(token)[head] = -expf(static_cast<float>(sinks.data[head]) - log_sum_exp.row(token)[head]) * dot;
}

}  // namespace

void launch_sinks_backward(const ops::AttentionBackward& op, const LaunchContext& context) {
  if (op.dsinks.empty()) return;
  ScratchSpace scratch(context.scratch);
  const Tensor terms = scratch.take(DType::f32, op.q.rows, op.shape.heads);
  const Geometry geometry{grid_of(divide_up(terms.elements(), kWarpsPerBlock)),
                          dim3(kWarpsPerBlock * kWarpSize)};
  with_element(op.y.dtype, [&]<typename T>(Access<T, 1>) {
    launch("sink_terms", sink_terms_kernel<T>, geometry, context.stream, op.y, op.dy, op.log_sum_exp,
           op.sinks, terms);
  });
  sum_columns(terms, op.dsinks, {}, op.accumulate, scratch, context.stream);
}

int64_t sinks_scratch_bytes(const ops::AttentionBackward& op) {
  if (op.dsinks.empty()) return 0;
  return ScratchSpace::cost(op.q.rows * op.shape.heads * size_of(DType::f32)) +
         sum_columns_scratch_bytes(op.q.rows, op.shape.heads);
}

void preload_sinks() {
  preload(sink_terms_kernel<float>);
  preload(sink_terms_kernel<Bf16>);
}

}  // namespace strata::cuda
