// One query's attention. A block takes up to kThreads columns of one head, and the keys that many at a time:
// each thread scores a key, and then sums a column of the values.

#include "core/cuda/kernels/kernels.h"
#include "core/cuda/launch.cuh"
#include "core/cuda/pack.cuh"
#include "core/cuda/reduce.cuh"

namespace strata::cuda {
namespace {

constexpr int kThreads = 128;

template <typename T>
__global__ void cached_attention_kernel(View<const T> q, View<const T> k, View<const T> v, View<T> y,
                                        ops::AttentionShape shape) {
  __shared__ float weights[kThreads];
  const int64_t head = blockIdx.x % shape.heads, column = blockIdx.x / shape.heads * kThreads + threadIdx.x;
  const int64_t start = head * shape.head_size,
                kv_start = head / (shape.heads / shape.kv_heads) * shape.head_size;
  float largest = -INFINITY, total = 0, sum = 0;
  for (int64_t first = 0; first < k.rows; first += kThreads) {
    const int64_t key = first + threadIdx.x;
    float score = 0;
    for (int64_t i = 0; key < k.rows && i < shape.head_size; ++i)
      score += static_cast<float>(q.data[start + i]) * static_cast<float>(k.row(key)[kv_start + i]);
    score = key < k.rows ? score * shape.scale : -INFINITY;

    const float new_largest = fmaxf(largest, block_reduce(score, Max()));
    const float fade = expf(largest - new_largest), weight = expf(score - new_largest);
    largest = new_largest;
    weights[threadIdx.x] = weight;
    __syncthreads();
    total = total * fade + block_reduce(weight, Add());
    sum *= fade;
    for (int64_t i = 0; column < shape.head_size && i < kThreads && first + i < k.rows; ++i)
      sum += weights[i] * static_cast<float>(v.row(first + i)[kv_start + column]);
    __syncthreads();
  }
  if (column < shape.head_size) y.data[start + column] = static_cast<T>(sum / total);
}

}  // namespace

void run(const ops::CachedAttention& op, const LaunchContext& context) {
  const Geometry geometry = {grid_of(op.shape.heads * divide_up(op.shape.head_size, kThreads)),
                             dim3(kThreads)};
  with_element(op.y.dtype, [&]<typename T>(Access<T, 1>) {
    launch("cached_attention", cached_attention_kernel<T>, geometry, context.stream, op.q, op.k, op.v, op.y,
           op.shape);
  });
}

void preload_cached_attention() {
  preload(cached_attention_kernel<float>);
  preload(cached_attention_kernel<Bf16>);
}

}  // namespace strata::cuda
