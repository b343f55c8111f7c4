// Scales, casts and products in FP8. The norms and activations find their own results' maxima.

#include <cuda_fp8.h>

#include "core/cuda/blas.h"
#include "core/cuda/kernels/kernels.h"
#include "core/cuda/kernels/maximum.cuh"
#include "core/cuda/launch.cuh"
#include "core/cuda/reduce.cuh"

namespace strata::cuda {
namespace {

constexpr int kMaximaWarps = 4;

// A warp takes a row.
template <int N>
__global__ void row_maxima_kernel(View<const Bf16> x, View<float> maxima) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (row >= x.rows) return;
  float most = 0;
#pragma unroll 4
  for (int64_t column = threadIdx.x * N; column < x.columns; column += kWarpSize * N)
    most = finite_maximum(most, load_pack<N>(x.row(row) + column));
  most = warp_reduce(most, Max{});
  if (threadIdx.x == 0) maxima.data[row] = most;
}

__global__ void find_scale_kernel(View<const float> maxima, int64_t real_rows, float largest,
                                  View<float> inverse_scale) {
  float most = kLeastFp8Maximum;
#pragma unroll 4
  for (int64_t row = threadIdx.x; row < real_rows; row += blockDim.x) most = fmaxf(most, maxima.data[row]);
  most = block_reduce(most, Max{});
  if (threadIdx.x == 0)
    *inverse_scale.data = 1 / __uint_as_float(__float_as_uint(largest / most) >> 23 << 23);
}

// A thread casts a square in its registers, and writes it either way. A warp has 8 squares across and 4
// down, so that it reads and writes whole sectors of 32 bytes without shared memory.
constexpr int kSide = 8, kSquaresAcross = 8, kSquaresDown = 16;

// value(i) is the element for byte i.
template <__nv_fp8_interpretation_t kTo, typename Value>
__device__ __forceinline__ void store_codes(uint8_t* to, const Value& value) {
  uint64_t codes = 0;
#pragma unroll
  for (int i = 0; i < kSide; i += 2)
    codes |= uint64_t{__nv_cvt_float2_to_fp8x2({value(i), value(i + 1)}, __NV_SATFINITE, kTo)} << 8 * i;
  *reinterpret_cast<uint64_t*>(to) = codes;
}

template <__nv_fp8_interpretation_t kTo, int N>
__global__ void __launch_bounds__(kSquaresAcross* kSquaresDown)
    cast_kernel(View<const Bf16> x, int64_t real_rows, View<const float> inverse_scale, View<uint8_t> y,
                View<uint8_t> transposed, unsigned blocks_across) {
  const int64_t top = (int64_t{blockIdx.x / blocks_across} * kSquaresDown + threadIdx.y) * kSide;
  const int64_t left = (int64_t{blockIdx.x % blocks_across} * kSquaresAcross + threadIdx.x) * kSide;
  if (top >= x.rows || left >= x.columns) return;

  Pack<Bf16, N> packs[kSide][kSide / N] = {};
#pragma unroll
  for (int row = 0; row < kSide; ++row) {
#pragma unroll
    for (int i = 0; i < kSide / N; ++i) {
      if (top + row < real_rows) packs[row][i] = load_pack<N>(x.row(top + row) + left + i * N);
    }
  }
  const float scale = 1 / *inverse_scale.data;
  float values[kSide][kSide];
#pragma unroll
  for (int row = 0; row < kSide; ++row) {
#pragma unroll
    for (int column = 0; column < kSide; ++column) {
      // The conversion would saturate an infinity. Times 0 it is NaN, which passes.
      const float value = unpack(packs[row][column / N])[column % N];
      values[row][column] = value * scale + value * 0;
    }
  }
#pragma unroll
  for (int i = 0; i < kSide; ++i) {
    if (y.data != nullptr) store_codes<kTo>(y.row(top + i) + left, [&](int j) { return values[i][j]; });
    if (transposed.data != nullptr)
      store_codes<kTo>(transposed.row(left + i) + top, [&](int j) { return values[j][i]; });
  }
}

__device__ __forceinline__ float widen(uint8_t code, bool is_e4m3) {
  return __half2float(is_e4m3 ? __nv_cvt_fp8_to_halfraw(code, __NV_E4M3)
                              : __nv_cvt_fp8_to_halfraw(code, __NV_E5M2));
}

// A thread for each element of a result that is not aligned as cuBLASLt needs.
template <typename T>
__global__ void plain_product_kernel(View<const uint8_t> a, bool a_is_e4m3, View<const float> a_inverse_scale,
                                     View<const uint8_t> b, bool b_is_e4m3, View<const float> b_inverse_scale,
                                     View<const Bf16> bias, View<const T> addend, View<T> y) {
  const auto [row, column] = pack_position(blockIdx.x, threadIdx.x, y.columns, 1);
  if (row >= y.rows) return;
  float sum = 0;
  for (int64_t i = 0; i < a.columns; ++i)
    sum += widen(a.row(row)[i], a_is_e4m3) * widen(b.row(column)[i], b_is_e4m3);
  sum *= *a_inverse_scale.data * *b_inverse_scale.data;
  if (bias.data != nullptr) sum += static_cast<float>(bias.data[column]);
  if (addend.data != nullptr) sum += static_cast<float>(addend.row(row)[column]);
  y.row(row)[column] = static_cast<T>(sum);
}

template <int N>
auto cast_kernel_for(DType to) {
  return to == DType::e4m3 ? cast_kernel<__NV_E4M3, N> : cast_kernel<__NV_E5M2, N>;
}

}  // namespace

void run(const ops::RowMaxima& op, const LaunchContext& context) {
  const bool packed = op.x.columns % 8 == 0 && rows_aligned(op.x);
  launch("row_maxima", packed ? row_maxima_kernel<8> : row_maxima_kernel<1>,
         {grid_of(divide_up(op.x.rows, kMaximaWarps)), dim3(kWarpSize, kMaximaWarps)}, context.stream, op.x,
         op.maxima);
}

void run(const ops::Fp8Cast& op, const LaunchContext& context) {
  if (!op.maxima.empty()) {
    launch("fp8_scale", find_scale_kernel, {grid_of(1), block_of(divide_up(op.x.rows, 4), kMaxBlockThreads)},
           context.stream, op.maxima, op.real_rows, largest_fp8(op.to), op.inverse_scale);
  }
  if (op.y.empty() && op.transposed.empty()) return;
  const int64_t across = divide_up(op.x.columns, kSide * kSquaresAcross);
  launch("fp8_cast", rows_aligned(op.x) ? cast_kernel_for<8>(op.to) : cast_kernel_for<1>(op.to),
         {grid_of(across * divide_up(op.x.rows, kSide * kSquaresDown)), dim3(kSquaresAcross, kSquaresDown)},
         context.stream, op.x, op.real_rows, op.inverse_scale, op.y, op.transposed,
         static_cast<unsigned>(across));
}

void run(const ops::Fp8Product& op, const LaunchContext& context) {
  if (rows_aligned(op.bias, op.addend, op.y)) {
    return context.blas.multiply(
        {.a = op.a,
         .b = op.b,
         .transpose_b = true,
         .c = op.addend,
         .bias = op.bias,
         .d = op.y,
         .a_inverse_scale = op.a_inverse_scale,
         .b_inverse_scale = op.b_inverse_scale},
        ScratchSpace(context.scratch).take_bytes(Blas::workspace_bytes(context.gpu)));
  }
  with_element(op.y.dtype, [&]<typename T, int N>(Access<T, N>) {
    launch("fp8_plain_product", plain_product_kernel<T>, thread_per_pack(op.y.rows, op.y.columns, 1),
           context.stream, op.a, op.a.dtype == DType::e4m3, op.a_inverse_scale, op.b,
           op.b.dtype == DType::e4m3, op.b_inverse_scale, op.bias, op.addend, op.y);
  });
}

int64_t scratch_bytes(const ops::Fp8Product& /*op*/, const Gpu& gpu) {
  return ScratchSpace::cost(Blas::workspace_bytes(gpu));
}

void run(const ops::SumColumns& op, const LaunchContext& context) {
  sum_columns(op.x, op.sums, {}, op.accumulate, ScratchSpace(context.scratch), context.stream);
}

int64_t scratch_bytes(const ops::SumColumns& op, const Gpu& /*gpu*/) {
  return sum_columns_scratch_bytes(op.x.rows, op.x.columns);
}

void preload_fp8() {
  preload(row_maxima_kernel<1>);
  preload(row_maxima_kernel<8>);
  preload(find_scale_kernel);
  for (const DType to : {DType::e4m3, DType::e5m2}) {
    preload(cast_kernel_for<1>(to));
    preload(cast_kernel_for<8>(to));
  }
  preload(plain_product_kernel<float>);
  preload(plain_product_kernel<Bf16>);
}

}  // namespace strata::cuda
