// Cross-entropy over the whole vocabulary, and over a part of it. A block takes one row.

#include <cfloat>
#include <cmath>

#include "core/cuda/kernels/kernels.h"
#include "core/cuda/launch.cuh"
#include "core/cuda/pack.cuh"
#include "core/cuda/reduce.cuh"

namespace strata::cuda {
namespace {

constexpr int kRowThreads = 512;
constexpr int kTilePacks = 14;  // for each thread

// The sum of exp(logit - max) over some logits.
struct Normaliser {
  float max = -FLT_MAX;  // finite, so that a padding logit of -infinity adds 0
  float sum = 0;

  __device__ void raise_max(float new_max) {
    sum *= __expf(max - new_max);
    max = new_max;
  }

  __device__ void join(const Normaliser& other) {
    raise_max(fmaxf(max, other.max));
    sum += other.sum * __expf(other.max - max);
  }

  template <int N>
  __device__ void add(const Floats<N>& logits) {
    float new_max = max;
#pragma unroll
    for (int i = 0; i < N; ++i) new_max = fmaxf(new_max, logits[i]);
    raise_max(new_max);
#pragma unroll
    for (int i = 0; i < N; ++i) sum += __expf(logits[i] - max);
  }
};

// The slope of the SoftCap that gave a logit. Without one, `inverse_cap` is 0.
__device__ __forceinline__ float cap_slope(float logit, float inverse_cap) {
  const float tanh = logit * inverse_cap;
  return 1 - tanh * tanh;
}

// The z-loss multiplies each class's probability by this, in the gradient.
__device__ __forceinline__ float z_gain(float z_loss, float max, float sum) {
  return z_loss > 0 ? 1 + 2 * z_loss * (max + logf(sum)) : 1;
}

// One thread's packs of a tile. A warp's packs are neighbours, so each lies at a constant offset from the
// first.
template <typename T, int N>
class Tile {
 public:
  __device__ static int columns() { return static_cast<int>(blockDim.x) * N * kTilePacks; }

  // Reads the tile that starts at column `start`, as far as column `end`.
  __device__ void read(T* row, int start, int end) {
    const int column =
        start + (threadIdx.x / kWarpSize * kWarpSize * kTilePacks + threadIdx.x % kWarpSize) * N;
    first_ = row + column;
    remaining_ = end - column;
    for_each([](T* place, Pack<T, N>& pack) { pack = load_pack<N>(place); });
  }

  template <typename Visit>
  __device__ void for_each(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kTilePacks; ++i) {
      if (i * kWarpSize * N < remaining_) visit(first_ + i * kWarpSize * N, packs_[i]);
    }
  }

 private:
  T* first_ = nullptr;
  int remaining_ = 0;
  Pack<T, N> packs_[kTilePacks] = {};
};

// Takes its row in tiles that fill the block's registers. The first pass runs from the row's end to its start
// and the second back again, so the second finds its first tile in registers and the next ones in the caches.
// The tiles cover the whole packs of real classes. The few columns after them are taken one by one.
template <typename T, int N>
__global__ void __launch_bounds__(kRowThreads, 1)
    cross_entropy_kernel(View<T> logits, View<const int32_t> targets, View<float> losses, int classes,
                         bool backward, View<const float> weights, float inverse_cap, float z_loss) {
  const float weight = weights.data == nullptr ? 1 : weights.data[blockIdx.x];
  T* row = logits.row(blockIdx.x);
  const int32_t target = targets.data[blockIdx.x];
  const int columns = static_cast<int>(logits.columns);
  if (target == kNoTarget) {
    if (threadIdx.x == 0) losses.data[blockIdx.x] = 0;
    for (int at = threadIdx.x * N; backward && at < columns; at += blockDim.x * N)
      store(row + at, Floats<N>{});
    return;
  }
  const float target_logit = threadIdx.x == 0 ? static_cast<float>(row[target]) : 0;
  const int packed = classes - classes % N;

  Normaliser normaliser;
  if (packed + static_cast<int>(threadIdx.x) < classes) normaliser.add(load<1>(row + packed + threadIdx.x));
  Tile<T, N> tile;
  for (int start = packed - packed % tile.columns(); start >= 0; start -= tile.columns()) {
    tile.read(row, start, packed);
    tile.for_each([&](T* /*place*/, const Pack<T, N>& pack) { normaliser.add(unpack(pack)); });
  }
  normaliser.raise_max(block_reduce(normaliser.max, Max{}));
  const float max = normaliser.max;
  const float sum = block_reduce(normaliser.sum, Add{});
  if (threadIdx.x == 0) losses.data[blockIdx.x] = logf(sum) + (max - target_logit);
  if (!backward) return;

  __syncthreads();  // thread 0 has read the target's logit
  const float gain = z_gain(z_loss, max, sum), factor = weight * gain / sum;
  const auto gradient_of = [&](float logit) {
    return __expf(logit - max) * factor * cap_slope(logit, inverse_cap);
  };
  for (int start = 0; start < packed; start += tile.columns()) {
    if (start > 0) tile.read(row, start, packed);
    tile.for_each([&](T* place, const Pack<T, N>& pack) {
      Floats<N> values = unpack(pack);
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = gradient_of(values[i]);
      store(place, values);
    });
  }
  for (int at = packed + threadIdx.x; at < columns; at += blockDim.x) {
    row[at] = static_cast<T>(at < classes ? gradient_of(static_cast<float>(row[at])) : 0.0F);
  }
  __syncthreads();  // the target's column has been written as any other
  if (threadIdx.x == 0)
    row[target] = static_cast<T>((__expf(target_logit - max) * gain / sum - 1) * weight *
                                 cap_slope(target_logit, inverse_cap));
}

template <typename T, int N>
__global__ void softmax_part_kernel(View<const T> logits, View<float> normalisers) {
  const T* row = logits.row(blockIdx.x);
  const int classes = static_cast<int>(logits.columns);
  const int packed = classes - classes % N;
  Normaliser normaliser;
#pragma unroll 4
  for (int at = threadIdx.x * N; at < packed; at += blockDim.x * N) normaliser.add(load<N>(row + at));
  if (packed + static_cast<int>(threadIdx.x) < classes) normaliser.add(load<1>(row + packed + threadIdx.x));
  normaliser.raise_max(block_reduce(normaliser.max, Max{}));
  const float sum = block_reduce(normaliser.sum, Add{});
  if (threadIdx.x != 0) return;
  normalisers.row(blockIdx.x)[0] = normaliser.max;
  normalisers.row(blockIdx.x)[1] = sum;
}

template <typename T, int N>
__global__ void cross_entropy_part_kernel(View<T> logits, View<const int32_t> targets,
                                          View<const float> normalisers, View<float> losses, Range classes,
                                          bool backward, View<const float> weights, float inverse_cap,
                                          float z_loss) {
  const float weight = weights.data == nullptr ? 1 : weights.data[blockIdx.x];
  T* row = logits.row(blockIdx.x);
  const bool scored = targets.data[blockIdx.x] != kNoTarget;
  const int64_t target = targets.data[blockIdx.x] - classes.first;
  const bool holds_target = scored && target >= 0 && target < classes.count;
  Normaliser whole;
  for (int64_t at = blockIdx.x; at < normalisers.rows; at += logits.rows)
    whole.join({normalisers.row(at)[0], normalisers.row(at)[1]});
  if (threadIdx.x == 0)
    losses.data[blockIdx.x] =
        holds_target ? logf(whole.sum) + (whole.max - static_cast<float>(row[target])) : 0;
  if (!backward) return;

  __syncthreads();  // thread 0 has read the target's logit
  const int live = scored ? static_cast<int>(classes.count) : 0;
  const float inverse = z_gain(z_loss, whole.max, whole.sum) / whole.sum;
#pragma unroll 2
  for (int at = threadIdx.x * N; at < logits.columns; at += blockDim.x * N) {
    Floats<N> values = load<N>(row + at);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float excess = __expf(values[i] - whole.max) * inverse - (at + i == target ? 1.0F : 0.0F);
      values[i] = at + i < live ? excess * weight * cap_slope(values[i], inverse_cap) : 0.0F;
    }
    store(row + at, values);
  }
}

Geometry block_per_row(const ConstTensor& logits, int width) {
  STRATA_CHECK(logits.columns <= kMaxRowColumns);
  return {grid_of(logits.rows), block_of(divide_up(logits.columns, 4 * width), kRowThreads)};
}

}  // namespace

void run(const ops::CrossEntropy& op, const LaunchContext& context) {
  STRATA_CHECK(op.logits.columns <= kMaxRowColumns);
  const bool packed = op.logits.columns % pack_width(op.logits.dtype) == 0 && rows_aligned(op.logits);
  with_access(op.logits.dtype, packed, [&]<typename T, int N>(Access<T, N>) {
    const Geometry geometry{grid_of(op.logits.rows),
                            block_of(divide_up(op.classes, N * kTilePacks), kRowThreads)};
    launch("cross_entropy", cross_entropy_kernel<T, N>, geometry, context.stream, op.logits, op.targets,
           op.losses, static_cast<int>(op.classes), op.backward, op.weights, op.cap > 0 ? 1 / op.cap : 0,
           op.z_loss);
  });
}

void run(const ops::SoftmaxPart& op, const LaunchContext& context) {
  with_access(op.logits.dtype, rows_aligned(op.logits), [&]<typename T, int N>(Access<T, N>) {
    launch("softmax_part", softmax_part_kernel<T, N>, block_per_row(op.logits, N), context.stream,
           op.logits.slice_columns(0, op.classes), op.normalisers);
  });
}

void run(const ops::CrossEntropyPart& op, const LaunchContext& context) {
  const bool packed = op.logits.columns % pack_width(op.logits.dtype) == 0 && rows_aligned(op.logits);
  with_access(op.logits.dtype, packed, [&]<typename T, int N>(Access<T, N>) {
    launch("cross_entropy_part", cross_entropy_part_kernel<T, N>, block_per_row(op.logits, N), context.stream,
           op.logits, op.targets, op.normalisers, op.losses, op.classes, op.backward, op.weights,
           op.cap > 0 ? 1 / op.cap : 0, op.z_loss);
  });
}

void preload_cross_entropy() {
  for_each_access([]<typename T, int N>(Access<T, N>) {
    preload(cross_entropy_kernel<T, N>);
    preload(softmax_part_kernel<T, N>);
    preload(cross_entropy_part_kernel<T, N>);
  });
}

}  // namespace strata::cuda
