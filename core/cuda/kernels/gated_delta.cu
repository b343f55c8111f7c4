// Chooses the gated delta rule's implementation, and finishes the gradients of its gates.

#include <algorithm>

#include "core/cuda/delta/delta.h"
#include "core/cuda/delta/gates.cuh"
#include "core/cuda/kernels/kernels.h"
#include "core/cuda/launch.cuh"
#include "core/cuda/pack.cuh"

namespace strata::cuda {
namespace {

// A thread for each token and head. It replaces its two gate terms by its shares of da_log and ddt_bias.
template <typename T>
__global__ void gates_backward_kernel(View<const T> a, View<const T> b, View<const T> a_log,
                                      View<const T> dt_bias, View<float> gate_terms, View<T> da, View<T> db) {
  using delta::element;
  const auto [token, head] = pack_position(blockIdx.x, threadIdx.x, a.columns, 1);
  if (token >= a.rows) return;
  float &first = gate_terms.row(token)[head], &second = gate_terms.row(token)[a.columns + head];
  const float dlog_decay = first, dv_dot_u = second;
  const float own_a_log = element(a_log, 0, head),
              biased_a = element(a, token, head) + element(dt_bias, 0, head);
  first = dlog_decay * delta::log_decay(own_a_log, biased_a);
  second = dlog_decay * -expf(own_a_log) * delta::logistic(biased_a);
  da.row(token)[head] = static_cast<T>(second);

  // With beta = sigmoid(b), both dv and u have a factor beta, so db = (1 - beta) / beta * dv . u. The product
  // has underflowed to zero long before the limit, which only keeps the other factor finite.
  db.row(token)[head] = static_cast<T>(dv_dot_u * expf(fminf(-element(b, token, head), 80)));
}

bool may_chunk(const ops::DeltaShape& shape, DType dtype, const Gpu& gpu) {
  return gpu.fuses_products && delta::chunked::takes(shape, dtype);
}

// Alignment is not known before a launch, so there is room for either implementation.
int64_t bytes_for_either(const ops::DeltaShape& shape, const ConstTensor& v, bool backward, const Gpu& gpu) {
  return std::max(
      delta::recurrent::scratch_bytes(shape, v.rows, v.dtype, backward),
      may_chunk(shape, v.dtype, gpu) ? delta::chunked::scratch_bytes(shape, v.rows, backward) : 0);
}

Tensor take_gate_terms(const ops::GatedDeltaBackward& op, ScratchSpace& scratch) {
  return scratch.take(DType::f32, op.dy.rows, 2 * op.shape.value_heads);
}

}  // namespace

void run(const ops::GatedDelta& op, const LaunchContext& context) {
  const ScratchSpace scratch(context.scratch);
  if (may_chunk(op.shape, op.y.dtype, context.gpu) && op.state.empty() &&
      rows_aligned(op.in.q, op.in.k, op.in.v, op.y)) {
    delta::chunked::run(op, scratch, context.stream);
  } else {
    delta::recurrent::run(op, scratch, context.stream);
  }
}

void run(const ops::GatedDeltaBackward& op, const LaunchContext& context) {
  ScratchSpace scratch(context.scratch);
  const Tensor gate_terms = take_gate_terms(op, scratch);
  if (may_chunk(op.shape, op.dy.dtype, context.gpu) &&
      rows_aligned(op.in.q, op.in.k, op.in.v, op.dy, op.dq, op.dk, op.dv)) {
    delta::chunked::run(op, gate_terms, scratch, context.stream);
  } else {
    delta::recurrent::run(op, gate_terms, scratch, context.stream);
  }

  const int64_t heads = op.shape.value_heads;
  with_element(op.dy.dtype, [&]<typename T>(Access<T, 1>) {
    launch("delta_gates_backward", gates_backward_kernel<T>, thread_per_pack(op.dy.rows, heads, 1),
           context.stream, op.in.a, op.in.b, op.in.a_log, op.in.dt_bias, gate_terms, op.da, op.db);
  });
  const int64_t first = op.da_log.empty() ? heads : 0, end = op.ddt_bias.empty() ? heads : 2 * heads;
  if (first == end) return;
  sum_columns(gate_terms.slice_columns(first, end - first), op.da_log, op.ddt_bias, op.accumulate, scratch,
              context.stream);
}

int64_t scratch_bytes(const ops::GatedDelta& op, const Gpu& gpu) {
  return bytes_for_either(op.shape, op.in.v, false, gpu);
}

int64_t scratch_bytes(const ops::GatedDeltaBackward& op, const Gpu& gpu) {
  ScratchSpace scratch;
  const Tensor gate_terms = take_gate_terms(op, scratch);
  return scratch.used_bytes() + std::max(bytes_for_either(op.shape, op.in.v, true, gpu),
                                         sum_columns_scratch_bytes(gate_terms.rows, gate_terms.columns));
}

void preload_gated_delta() {
  preload(gates_backward_kernel<float>);
  preload(gates_backward_kernel<Bf16>);
  delta::recurrent::preload_kernels();
  delta::chunked::preload_kernels();
}

}  // namespace strata::cuda
