// Passes over whole slabs of weights and gradients: AdamW, conversion, addition and clearing.

#include "core/cuda/kernels/adamw.cuh"
#include "core/cuda/kernels/kernels.h"
#include "core/cuda/launch.cuh"
#include "core/cuda/pack.cuh"
#include "core/stochastic_rounding.h"

namespace strata::cuda {
namespace {

constexpr int kUpdateWidth = 4;
constexpr int kConvertWidth = 8;

// Only for bf16 is `noise(i)` called.
template <int N, typename T, typename Noise>
__device__ __forceinline__ void store_state(T* to, const Floats<N>& values, const Noise& noise) {
  if constexpr (std::is_same_v<T, float>) {
    store(to, values);
  } else {
    Pack<uint16_t, N> pack;
#pragma unroll
    for (int i = 0; i < N; ++i) pack.words[i] = round_stochastically(__float_as_uint(values[i]), noise(i));
    store_pack(reinterpret_cast<uint16_t*>(to), pack);
  }
}

template <typename Gradient, typename Master, typename Moment, int N>
__global__ void adamw_kernel(View<const Gradient> gradient, View<Master> master, View<Moment> first_moment,
                             View<Moment> second_moment, View<Bf16> working, ops::AdamWCoefficients c,
                             int64_t decayed_elements, RoundingSeeds seeds, uint32_t first_index) {
  const int64_t at = (int64_t{blockIdx.x} * kElementwiseThreads + threadIdx.x) * N;
  if (at >= master.columns) return;
  const Floats<N> unscaled = load<N>(gradient.data + at);
  Floats<N> m = load<N>(first_moment.data + at);
  Floats<N> v = load<N>(second_moment.data + at);
  Floats<N> w = load<N>(master.data + at);
#pragma unroll
  for (int i = 0; i < N; ++i) adamw_step(c, unscaled[i], at + i < decayed_elements, w[i], m[i], v[i]);
  const uint32_t index = first_index + static_cast<uint32_t>(at);
  store_state(first_moment.data + at, m,
              [=](int i) { return rounding_bits(seeds.moments, index + i) & 0xffff; });
  store_state(second_moment.data + at, v,
              [=](int i) { return rounding_bits(seeds.moments, index + i) >> 16; });
  store_state(master.data + at, w, [=](int i) { return rounding_bits(seeds.master, index + i) >> 16; });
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

ops::AdamW part_of(ops::AdamW op, int64_t first, int64_t count) {
  op.decayed_elements -= first;
  op.first_element += first;
  op.gradient = op.gradient.slice_columns(first, count);
  for (Tensor* tensor : {&op.master, &op.m, &op.v, &op.working}) {
    if (!tensor->empty()) *tensor = tensor->slice_columns(first, count);
  }
  return op;
}

// The op's elements share their rounding seeds.
template <int N>
void launch_update(const ops::AdamW& op, cudaStream_t stream) {
  if (op.master.empty()) return;
  with_element(op.gradient.dtype, [&]<typename Gradient>(Access<Gradient, 1>) {
    with_element(op.master.dtype, [&]<typename Master>(Access<Master, 1>) {
      with_element(op.m.dtype, [&]<typename Moment>(Access<Moment, 1>) {
        launch("adamw", adamw_kernel<Gradient, Master, Moment, N>, thread_per_pack(1, op.master.columns, N),
               stream, op.gradient, op.master, op.m, op.v, op.working, op.coefficients, op.decayed_elements,
               rounding_seeds(op.rounding_key, op.first_element), static_cast<uint32_t>(op.first_element));
      });
    });
  });
}

template <typename From, typename To, int N>
void convert_columns(const ops::Convert& op, int64_t first, int64_t count, cudaStream_t stream) {
  if (count == 0) return;
  launch("convert", convert_kernel<From, To, N>, thread_per_pack(op.y.rows, count, N), stream,
         op.x.slice_columns(first, count), op.y.slice_columns(first, count));
}

}  // namespace

// A slab may have any length, so its last few elements get a launch of their own.
void run(const ops::AdamW& op, const LaunchContext& context) {
  if (has_scales(op.m.dtype)) return run_with_8_bit_moments(op, context);
  STRATA_CHECK(op.m.dtype == op.v.dtype && (op.master.dtype == DType::f32 || op.working.empty()));
  for (int64_t first = 0; first < op.master.columns;) {
    const int64_t count = std::min(op.master.columns - first, rest_of_rounding_run(op.first_element + first));
    const ops::AdamW part = part_of(op, first, count);
    const bool aligned = rows_aligned(part.gradient, part.master, part.m, part.v, part.working);
    const int64_t packed = aligned ? count - count % kUpdateWidth : 0;
    launch_update<kUpdateWidth>(part_of(part, 0, packed), context.stream);
    launch_update<1>(part_of(part, packed, count - packed), context.stream);
    first += count;
  }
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
    launch("add", add_kernel<T, N>, thread_per_pack(op.y.rows, op.y.columns, N), context.stream, op.x, op.y);
  });
}

void run(const ops::Zero& op, const LaunchContext& context) {
  STRATA_CHECK(op.y.contiguous());
  check(cudaMemsetAsync(op.y.data, 0, op.y.extent_bytes(), context.stream), "cudaMemsetAsync");
}

cudaError_t try_loading_a_kernel() {
  cudaFuncAttributes attributes;
  cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(adamw_kernel<float, float, float, 1>));
  return cudaGetLastError();
}

void preload_weights() {
  for_each_access([]<typename From, int N>(Access<From, N>) {
    constexpr int width = N == 1 ? 1 : kConvertWidth;
    preload(add_kernel<From, N>);
    preload(convert_kernel<From, float, width>);
    preload(convert_kernel<From, Bf16, width>);
    constexpr int update_width = N == 1 ? 1 : kUpdateWidth;
    preload(adamw_kernel<From, float, float, update_width>);
    preload(adamw_kernel<From, float, Bf16, update_width>);
    preload(adamw_kernel<From, Bf16, float, update_width>);
    preload(adamw_kernel<From, Bf16, Bf16, update_width>);
  });
}

}  // namespace strata::cuda
