// One query's attention. The keys are dealt to many warps for each head, so that a long cache keeps the whole
// GPU reading. A second kernel joins their parts.

#include <algorithm>

#include "core/cuda/attention/scores.cuh"
#include "core/cuda/kernels/kernels.h"
#include "core/cuda/launch.cuh"
#include "core/cuda/pack.cuh"
#include "core/cuda/reduce.cuh"

namespace strata::cuda {
namespace {

constexpr int kMostParts = 128;
constexpr int kWarpsPerBlock = 4;

// A warp takes its keys in rounds. Each team of neighbouring lanes reads a few of a round's keys.
constexpr int kTeamLanes = 8;
constexpr int kTeams = kWarpSize / kTeamLanes;
constexpr int kTeamKeys = 8;
constexpr int kRoundKeys = kTeams * kTeamKeys;

template <typename Combine>
__device__ __forceinline__ float reduce_teams(float value, Combine combine) {
#pragma unroll
  for (int distance = kTeamLanes; distance < kWarpSize; distance *= 2)
    value = combine(value, __shfl_xor_sync(0xffffffffU, value, distance));
  return value;
}

// A warp for each row of sums [parts * heads, value_size] and normalisers [parts * heads, 2]. Those get the
// largest score, and the total of the weights e^(score - largest) that multiply the values in `sums`.
template <typename T, int N>
__global__ void attend_part_kernel(View<const T> q, View<const T> k, View<const T> v,
                                   ops::AttentionShape shape, View<float> sums, View<float> normalisers) {
  const int64_t row = int64_t{blockIdx.x} * kWarpsPerBlock + threadIdx.x / kWarpSize;
  if (row >= sums.rows) return;
  const int64_t head = row % shape.heads, kv_head = head / (shape.heads / shape.kv_heads);
  const int64_t start = row / shape.heads * kRoundKeys, step = sums.rows / shape.heads * kRoundKeys;
  const auto team = static_cast<int>(threadIdx.x % kWarpSize / kTeamLanes);
  const auto own_column = static_cast<int>(threadIdx.x % kTeamLanes * N);

  float largest = -INFINITY, total = 0;
  for (int64_t round = start; round < k.rows; round += step) {
    // Keys past the last read it again, and get no weight.
    const auto key_of = [&](int i) { return min(round + i * kTeams + team, k.rows - 1); };
    float weights[kTeamKeys] = {};
    for (int64_t column = own_column; column < shape.head_size; column += kTeamLanes * N) {
      const Floats<N> query = load<N>(q.data + head * shape.head_size + column);
#pragma unroll
      for (int i = 0; i < kTeamKeys; ++i) {
        const Floats<N> key = load<N>(k.row(key_of(i)) + kv_head * shape.head_size + column);
#pragma unroll
        for (int j = 0; j < N; ++j) weights[i] += query[j] * key[j];
      }
    }

    float peak = largest;
#pragma unroll
    for (int i = 0; i < kTeamKeys; ++i) {
      const float score = capped(warp_reduce(weights[i], Add(), kTeamLanes), shape);
      weights[i] = round + i * kTeams + team < k.rows ? score : -INFINITY;
      peak = fmaxf(peak, weights[i]);
    }
    peak = reduce_teams(peak, Max());
    const float fade = expf(largest - peak);
    largest = peak;
    total *= fade;
#pragma unroll
    for (int i = 0; i < kTeamKeys; ++i) total += weights[i] = expf(weights[i] - largest);

    for (int64_t left = 0; left < shape.value_size; left += kTeamLanes * N) {
      const int64_t column = left + own_column;
      const bool present = column < shape.value_size;
      Floats<N> sum{};
      if (present && team == 0 && round > start) sum = load<N>(sums.row(row) + column);
#pragma unroll
      for (int j = 0; j < N; ++j) sum[j] *= fade;
#pragma unroll
      for (int i = 0; i < kTeamKeys; ++i) {
        const Floats<N> value =
            load<N>(v.row(key_of(i)) + kv_head * shape.value_size + (present ? column : 0));
#pragma unroll
        for (int j = 0; j < N; ++j) sum[j] += weights[i] * value[j];
      }
#pragma unroll
      for (int j = 0; j < N; ++j) sum[j] = reduce_teams(sum[j], Add());
      if (present && team == 0) store(sums.row(row) + column, sum);
    }
  }
  total = reduce_teams(total, Add());
  if (threadIdx.x % kWarpSize == 0) store(normalisers.row(row), Floats<2>{{largest, total}});
}

// A block for each head, in which each thread weighs a part, and then sums some columns.
template <typename T>
__global__ void join_parts_kernel(View<const float> sums, View<const float> normalisers, View<const T> sinks,
                                  View<T> y) {
  __shared__ float fades[kMostParts];
  const int64_t head = blockIdx.x, heads = gridDim.x, parts = sums.rows / heads;
  const Floats<2> own =
      threadIdx.x < parts ? load<2>(normalisers.row(threadIdx.x * heads + head)) : Floats<2>{{-INFINITY, 0}};
  const float sink = sink_of(sinks, head), largest = fmaxf(sink, block_reduce(own[0], Max()));
  const float fade = fades[threadIdx.x] = expf(own[0] - largest);
  const float total = block_reduce(own[1] * fade, Add()) + expf(sink - largest);
  __syncthreads();
  for (int64_t column = threadIdx.x; column < sums.columns; column += kMostParts) {
    float sum = 0;
#pragma unroll 8
    for (int64_t part = 0; part < parts; ++part) sum += fades[part] * sums.row(part * heads + head)[column];
    y.data[head * sums.columns + column] = static_cast<T>(sum / total);
  }
}

struct Parts {
  Tensor sums, normalisers;
};

Parts take_parts(const ops::AttentionShape& shape, int64_t count, ScratchSpace& scratch) {
  return {scratch.take(DType::f32, count * shape.heads, shape.value_size),
          scratch.take(DType::f32, count * shape.heads, 2)};
}

}  // namespace

void run(const ops::CachedAttention& op, const LaunchContext& context) {
  ScratchSpace scratch(context.scratch);
  const Parts parts =
      take_parts(op.shape, std::min<int64_t>(divide_up(op.k.rows, kRoundKeys), kMostParts), scratch);
  const int64_t width = pack_width(op.y.dtype);
  const bool packed =
      op.shape.head_size % width == 0 && op.shape.value_size % width == 0 && rows_aligned(op.q, op.k, op.v);
  with_access(op.y.dtype, packed, [&]<typename T, int N>(Access<T, N>) {
    const Geometry geometry{grid_of(divide_up(parts.sums.rows, kWarpsPerBlock)),
                            dim3(kWarpsPerBlock * kWarpSize)};
    launch("attend_part", attend_part_kernel<T, N>, geometry, context.stream, op.q, op.k, op.v, op.shape,
           parts.sums, parts.normalisers);
    launch("join_parts", join_parts_kernel<T>, {grid_of(op.shape.heads), dim3(kMostParts)}, context.stream,
           parts.sums, parts.normalisers, op.sinks, op.y);
  });
}

int64_t scratch_bytes(const ops::CachedAttention& op, const Gpu& /*gpu*/) {
  ScratchSpace scratch;
  take_parts(op.shape, kMostParts, scratch);
  return scratch.used_bytes();
}

void preload_cached_attention() {
  for_each_access([]<typename T, int N>(Access<T, N>) {
    preload(attend_part_kernel<T, N>);
    preload(join_parts_kernel<T>);
  });
}

}  // namespace strata::cuda
