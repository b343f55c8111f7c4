// Compressed messages. Each thread takes one block of the format, so a scale needs no other thread.

#include "core/cuda/kernels/kernels.h"
#include "core/cuda/launch.cuh"
#include "core/cuda/pack.cuh"
#include "core/message_format.h"
#include "core/stochastic_rounding.h"

namespace strata::cuda {
namespace {

constexpr int kBlockWidth = kMessageBlock;

__device__ __forceinline__ int64_t first_of_block() {
  return (int64_t{blockIdx.x} * kElementwiseThreads + threadIdx.x) * kBlockWidth;
}

__device__ __forceinline__ Floats<kBlockWidth> sum_of_block(View<const float> x, View<const float> terms,
                                                            int64_t at) {
  Floats<kBlockWidth> sum = {};
  if (x.data != nullptr) sum += load<kBlockWidth>(x.data + at);
  for (int64_t row = 0; row < terms.rows; ++row) sum += load<kBlockWidth>(terms.row(row) + at);
  return sum;
}

template <Transport Format>
__global__ void compress_kernel(View<const float> x, View<const float> terms, View<int32_t> message,
                                uint32_t seed, uint32_t first_index) {
  const int64_t at = first_of_block();
  if (at >= x.columns) return;
  const Floats<kBlockWidth> sum = sum_of_block(x, terms, at);
  if constexpr (Format == Transport::bf16) {
    store(reinterpret_cast<Bf16*>(message.data) + at, sum);
  } else {
    int32_t largest = 0;
#pragma unroll
    for (int i = 0; i < kBlockWidth; ++i) largest = max(largest, finite_magnitude(sum[i]));
    const int32_t exponent = scale_exponent(largest);
    const uint32_t index = first_index + static_cast<uint32_t>(at);
    Pack<int8_t, kBlockWidth> codes;
#pragma unroll
    for (int i = 0; i < kBlockWidth; ++i)
      codes.words[i] = static_cast<int8_t>(code_of(sum[i], exponent, rounding_bits(seed, index + i)));
    store_pack(reinterpret_cast<int8_t*>(message.data) + at, codes);
    reinterpret_cast<uint8_t*>(message.data)[x.columns + at / kBlockWidth] = static_cast<uint8_t>(exponent);
  }
}

template <Transport Format>
__global__ void sum_compressed_kernel(View<const float> x, View<const float> terms,
                                      View<const int32_t> messages, View<float> y) {
  const int64_t at = first_of_block();
  if (at >= y.columns) return;
  Floats<kBlockWidth> sum = sum_of_block(x, terms, at);
  for (int64_t row = 0; row < messages.rows; ++row) {
    const int32_t* message = messages.row(row);
    if constexpr (Format == Transport::bf16) {
      sum += load<kBlockWidth>(reinterpret_cast<const Bf16*>(message) + at);
    } else {
      const auto codes = load_pack<kBlockWidth>(reinterpret_cast<const int8_t*>(message) + at);
      const int32_t exponent = reinterpret_cast<const uint8_t*>(message)[y.columns + at / kBlockWidth];
#pragma unroll
      for (int i = 0; i < kBlockWidth; ++i) sum[i] += value_of(codes.words[i], exponent);
    }
  }
  store(y.data + at, sum);
}

}  // namespace

void run_on(cudaStream_t stream, const ops::Compress& op) {
  STRATA_CHECK(op.x.columns % kBlockWidth == 0 && rows_aligned(op.x, op.terms, op.message));
  launch("compress",
         op.format == Transport::bf16 ? compress_kernel<Transport::bf16> : compress_kernel<Transport::int8>,
         thread_per_pack(1, op.x.columns, kBlockWidth), stream, op.x, op.terms, op.message, op.seed,
         static_cast<uint32_t>(op.first_element));
}

void run_on(cudaStream_t stream, const ops::SumCompressed& op) {
  STRATA_CHECK(op.y.columns % kBlockWidth == 0 && rows_aligned(op.x, op.terms, op.messages, op.y));
  launch("sum_compressed",
         op.format == Transport::bf16 ? sum_compressed_kernel<Transport::bf16>
                                      : sum_compressed_kernel<Transport::int8>,
         thread_per_pack(1, op.y.columns, kBlockWidth), stream, op.x, op.terms, op.messages, op.y);
}

void preload_transport() {
  preload(compress_kernel<Transport::bf16>);
  preload(compress_kernel<Transport::int8>);
  preload(sum_compressed_kernel<Transport::bf16>);
  preload(sum_compressed_kernel<Transport::int8>);
}

}  // namespace strata::cuda
