// AdamW with the 8-bit moments of core/dynamic8.h. A warp takes a block of them.

#include "core/cuda/kernels/adamw.cuh"
#include "core/cuda/kernels/kernels.h"
#include "core/cuda/launch.cuh"
#include "core/cuda/pack.cuh"
#include "core/cuda/reduce.cuh"
#include "core/dynamic8.h"

namespace strata::cuda {
namespace {

// A block is a word with its scale, then words of four codes. A thread has every 32nd of those.
constexpr int kWordCodes = 4;
constexpr int kBlockWords = sizeof(Dynamic8Block) / sizeof(uint32_t);
constexpr int kThreadWords = kDynamic8Elements / kWordCodes / kWarpSize;

using Moments = Floats<kWordCodes>[kThreadWords];

template <bool Signed>
__device__ __forceinline__ void decode_moments(const DynamicMap<Signed>& map, const uint32_t* block,
                                               unsigned lane, Moments& values) {
  const float scale = __uint_as_float(block[0]);
#pragma unroll
  for (int word = 0; word < kThreadWords; ++word) {
    const uint32_t codes = block[1 + word * kWarpSize + lane];
#pragma unroll
    for (int i = 0; i < kWordCodes; ++i)
      values[word][i] = __fmul_rn(map.level(static_cast<int>(codes >> 8 * i & 0xff)), scale);
  }
}

template <bool Signed>
__device__ __forceinline__ void encode_moments(const DynamicMap<Signed>& map, const Moments& values,
                                               unsigned lane, uint32_t* block) {
  float scale = 0;
#pragma unroll
  for (int i = 0; i < kThreadWords * kWordCodes; ++i)
    scale = fmaxf(scale, fabsf(values[i / kWordCodes][i % kWordCodes]));
  scale = warp_reduce(scale, Max());
  if (lane == 0) block[0] = __float_as_uint(scale);
  const float inverse = inverse_of_scale(scale);
#pragma unroll
  for (int word = 0; word < kThreadWords; ++word) {
    uint32_t codes = 0;
#pragma unroll
    for (int i = 0; i < kWordCodes; ++i)
      codes |= static_cast<uint32_t>(map.code(values[word][i], inverse)) << 8 * i;
    block[1 + word * kWarpSize + lane] = codes;
  }
}

// N elements are loaded at once: those of a word, or one where the operands are not aligned.
template <typename Gradient, int N>
__global__ void adamw8_kernel(View<const Gradient> gradient, View<float> master, View<uint32_t> first_moment,
                              View<uint32_t> second_moment, View<Bf16> working, ops::AdamWCoefficients c,
                              int64_t decayed_elements) {
  __shared__ DynamicMap<true> signed_map;
  __shared__ DynamicMap<false> unsigned_map;
  if (threadIdx.x == 0) {
    constexpr auto kSigned = DynamicMap<true>::make();
    constexpr auto kUnsigned = DynamicMap<false>::make();
    signed_map = kSigned;
    unsigned_map = kUnsigned;
  }
  __syncthreads();

  const int64_t block = (int64_t{blockIdx.x} * kElementwiseThreads + threadIdx.x) / kWarpSize;
  const unsigned lane = threadIdx.x % kWarpSize;
  if (block * kDynamic8Elements >= master.columns) return;
  Moments m, v;
  decode_moments(signed_map, first_moment.data + block * kBlockWords, lane, m);
  decode_moments(unsigned_map, second_moment.data + block * kBlockWords, lane, v);
  __syncwarp();  // all have read the scales that the first lane overwrites
#pragma unroll
  for (int first = 0; first < kThreadWords * kWordCodes; first += N) {
    const int word = first / kWordCodes, place = first % kWordCodes;
    const int64_t at = block * kDynamic8Elements + (word * kWarpSize + lane) * kWordCodes + place;
    const Floats<N> unscaled = load<N>(gradient.data + at);
    Floats<N> w = load<N>(master.data + at);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      float &mean = m[word][place + i], &square = v[word][place + i];
      adamw_step(c, unscaled[i], at + i < decayed_elements, w[i], mean, square);
      if (!(fabsf(mean) < INFINITY && square < INFINITY)) mean = square = 0;
    }
    store(master.data + at, w);
    if (working.data != nullptr) store(working.data + at, w);
  }
  encode_moments(signed_map, m, lane, first_moment.data + block * kBlockWords);
  encode_moments(unsigned_map, v, lane, second_moment.data + block * kBlockWords);
}

Tensor words_of(const Tensor& moments) {
  return Tensor::vector(moments.data, DType::i32, moments.extent_bytes() / size_of(DType::i32));
}

}  // namespace

void run_with_8_bit_moments(const ops::AdamW& op, const LaunchContext& context) {
  STRATA_CHECK(op.suits_8_bits());
  if (op.master.empty()) return;
  const bool aligned = rows_aligned(op.gradient, op.master, op.working);
  with_element(op.gradient.dtype, [&]<typename Gradient>(Access<Gradient, 1>) {
    launch("adamw8", aligned ? adamw8_kernel<Gradient, kWordCodes> : adamw8_kernel<Gradient, 1>,
           thread_per_pack(1, op.master.columns, kThreadWords * kWordCodes), context.stream, op.gradient,
           op.master, words_of(op.m), words_of(op.v), op.working, op.coefficients, op.decayed_elements);
  });
}

void preload_adamw8() {
  for_each_access([]<typename Gradient, int N>(Access<Gradient, N>) {
    preload(adamw8_kernel < Gradient, N == 1 ? 1 : kWordCodes >);
  });
}

}  // namespace strata::cuda
