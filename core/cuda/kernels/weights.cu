// Passes over whole slabs of weights and gradients: AdamW, conversion, addition and clearing.

#include "core/cuda/kernels/kernels.h"
#include "core/cuda/launch.cuh"
#include "core/cuda/pack.cuh"

namespace strata::cuda {
namespace {

constexpr int kUpdateWidth = 4;
constexpr int kConvertWidth = 8;

// The _rn intrinsics are never fused, which keeps the bits equal to every other back end's.
template <int N>
__global__ void adamw_kernel(View<const float> gradient, View<float> master, View<float> first_moment,
                             View<float> second_moment, View<Bf16> working, ops::AdamWCoefficients c,
                             int64_t decayed_elements) {
  const int64_t at = (int64_t{blockIdx.x} * kElementwiseThreads + threadIdx.x) * N;
  if (at >= master.columns) return;
  const Floats<N> unscaled = load<N>(gradient.data + at);
  Floats<N> m = load<N>(first_moment.data + at);
  Floats<N> v = load<N>(second_moment.data + at);
  Floats<N> w = load<N>(master.data + at);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float g = __fmul_rn(unscaled[i], c.gradient_scale);
    m[i] = __fadd_rn(m[i], __fmul_rn(__fsub_rn(g, m[i]), c.one_minus_beta1));
    v[i] = __fadd_rn(__fmul_rn(v[i], c.beta2), __fmul_rn(__fmul_rn(g, g), c.one_minus_beta2));
    if (at + i < decayed_elements) w[i] = __fmul_rn(w[i], c.decay);
    const float denominator = __fadd_rn(__fmul_rn(__fsqrt_rn(v[i]), c.inverse_sqrt_correction2), c.epsilon);
    w[i] = __fsub_rn(w[i], __fmul_rn(c.step_size, __fdiv_rn(m[i], denominator)));
  }
  store(first_moment.data + at, m);
  store(second_moment.data + at, v);
  store(master.data + at, w);
  if (working.data != nullptr) store(working.data + at, w);
}

template <typename From, typename To, int N>
__global__ void convert_kernel(View<const From> x, View<To> y) {
  const auto [row, column] = pack_position(blockIdx.x, threadIdx.x, y.columns, N);
  if (row < y.rows) store(y.row(row) + column, load<N>(x.row(row) + column));
}

template <typename T, int N>
__global__ void add_kernel(View<const T> x, View<T> y) {
  const auto [row, column] = pack_position(blockIdx.x, threadIdx.x, y.columns, N);
  if (row >= y.rows) return;
  Floats<N> sum = load<N>(y.row(row) + column);
  sum += load<N>(x.row(row) + column);
  store(y.row(row) + column, sum);
}

template <int N>
void update_columns(const ops::AdamW& op, int64_t first, int64_t count, cudaStream_t stream) {
  if (count == 0) return;
  const auto part = [&](const auto& tensor) {
    return tensor.empty() ? tensor : tensor.slice_columns(first, count);
  };
  launch("adamw", adamw_kernel<N>, thread_per_pack(1, count, N), stream,
         view_of<const float>(part(op.gradient)), view_of<float>(part(op.master)), view_of<float>(part(op.m)),
         view_of<float>(part(op.v)), view_of<Bf16>(part(op.working)), op.coefficients,
         op.decayed_elements - first);
}

template <typename From, typename To, int N>
void convert_columns(const ops::Convert& op, int64_t first, int64_t count, cudaStream_t stream) {
  if (count == 0) return;
  launch("convert", convert_kernel<From, To, N>, thread_per_pack(op.y.rows, count, N), stream,
         view_of<const From>(op.x.slice_columns(first, count)),
         view_of<To>(op.y.slice_columns(first, count)));
}

}  // namespace

// A slab may have any length, so its last few elements get a launch of their own.
void run(const ops::AdamW& op, const LaunchContext& context) {
  const int64_t count = op.master.columns;
  const bool aligned = rows_aligned(op.gradient, op.master, op.m, op.v, op.working);
  const int64_t packed = aligned ? count - count % kUpdateWidth : 0;
  update_columns<kUpdateWidth>(op, 0, packed, context.stream);
  update_columns<1>(op, packed, count - packed, context.stream);
}

void run(const ops::Convert& op, const LaunchContext& context) {
  const int64_t count = op.y.columns;
  const int64_t packed = rows_aligned(op.x, op.y) ? count - count % kConvertWidth : 0;
  with_element(op.x.dtype, [&]<typename From>(Access<From, 1>) {
    with_element(op.y.dtype, [&]<typename To>(Access<To, 1>) {
      convert_columns<From, To, kConvertWidth>(op, 0, packed, context.stream);
      convert_columns<From, To, 1>(op, packed, count - packed, context.stream);
    });
  });
}

void run(const ops::Add& op, const LaunchContext& context) {
  const bool packed = op.y.columns % pack_width(op.y.dtype) == 0 && rows_aligned(op.x, op.y);
  with_access(op.y.dtype, packed, [&]<typename T, int N>(Access<T, N>) {
    launch("add", add_kernel<T, N>, thread_per_pack(op.y.rows, op.y.columns, N), context.stream,
           view_of<const T>(op.x), view_of<T>(op.y));
  });
}

void run(const ops::Zero& op, const LaunchContext& context) {
  STRATA_CHECK(op.y.contiguous());
  check(cudaMemsetAsync(op.y.data, 0, op.y.extent_bytes(), context.stream), "cudaMemsetAsync");
}

cudaError_t try_loading_a_kernel() {
  cudaFuncAttributes attributes;
  cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(adamw_kernel<1>));
  return cudaGetLastError();
}

void preload_weights() {
  preload(adamw_kernel<kUpdateWidth>);
  preload(adamw_kernel<1>);
  for_each_access([]<typename From, int N>(Access<From, N>) {
    constexpr int width = N == 1 ? 1 : kConvertWidth;
    preload(add_kernel<From, N>);
    preload(convert_kernel<From, float, width>);
    preload(convert_kernel<From, Bf16, width>);
  });
}

}  // namespace strata::cuda
