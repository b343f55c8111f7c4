// Cross-entropy over a part of the vocabulary. A block takes one row.

#include "core/cuda/kernels/kernels.h"
#include "core/cuda/kernels/normaliser.cuh"
#include "core/cuda/launch.cuh"
#include "core/cuda/reduce.cuh"

namespace strata::cuda {
namespace {

constexpr int kRowThreads = 512;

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
                                          bool backward, View<const float> weights) {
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
  const float inverse = 1 / whole.sum;
#pragma unroll 2
  for (int at = threadIdx.x * N; at < logits.columns; at += blockDim.x * N) {
    Floats<N> values = load<N>(row + at);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float excess = __expf(values[i] - whole.max) * inverse - (at + i == target ? 1.0F : 0.0F);
      values[i] = at + i < live ? excess * weight : 0.0F;
    }
    store(row + at, values);
  }
}

Geometry block_per_row(const ConstTensor& logits, int width) {
  STRATA_CHECK(logits.columns <= kMaxRowColumns);
  return {grid_of(logits.rows), block_of(divide_up(logits.columns, 4 * width), kRowThreads)};
}

}  // namespace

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
           op.logits, op.targets, op.normalisers, op.losses, op.classes, op.backward, op.weights);
  });
}

void preload_cross_entropy_part() {
  for_each_access([]<typename T, int N>(Access<T, N>) {
    preload(softmax_part_kernel<T, N>);
    preload(cross_entropy_part_kernel<T, N>);
  });
}

}  // namespace strata::cuda
