#pragma once

#include <cuda_bf16.h>

#include <cmath>
#include <cstdint>

#include "core/cuda/attention/mask.cuh"
#include "core/cuda/attention/scores.cuh"
#include "core/cuda/attention/tiles.h"
#include "core/cuda/reduce.cuh"
#include "core/cuda/view.h"

namespace strata::cuda::tiled {

constexpr int kThreads = 128;
constexpr int kRowsPerBlock = kThreads / kWarpSize;

// Where head `head` of a token lies among the rows of a grouped matrix.
__device__ inline int64_t grouped_row(int64_t token, int64_t tokens, int head, int group) {
  return (head / group * tokens + token) * group + head % group;
}

// x: [T, heads * head_size]. One block per token.
template <typename T>
__global__ void group_heads(View<const T> x, View<T> grouped, int group) {
  const int head_size = static_cast<int>(grouped.columns);
  const int64_t token = blockIdx.x;
  for (int column = static_cast<int>(threadIdx.x); column < x.columns; column += kThreads) {
    grouped.row(grouped_row(token, x.rows, column / head_size, group))[column % head_size] =
        x.row(token)[column];
  }
}

template <typename From, typename To>
__global__ void ungroup_heads(View<const From> grouped, View<To> x, int group) {
  const int head_size = static_cast<int>(grouped.columns);
  const int64_t token = blockIdx.x;
  for (int column = static_cast<int>(threadIdx.x); column < x.columns; column += kThreads) {
    x.row(token)[column] =
        To(grouped.row(grouped_row(token, x.rows, column / head_size, group))[column % head_size]);
  }
}

// What a row of a tile's scores stands for. The columns from `begin` to `end` are the keys it sees.
struct Query {
  int64_t token;
  int64_t head;
  int begin;
  int end;
};

__device__ inline Query query_of(int64_t row, const Tile& tile, const ops::AttentionShape& shape,
                                 const View<const int32_t>& offsets) {
  const int64_t group = shape.heads / shape.kv_heads;
  const int64_t token = tile.first_query + row / group % tile.queries;
  const Span keys = keys_seen_by(static_cast<int>(token), offsets, shape.window);
  return {token, row / (group * tile.queries) * group + row % group,
          static_cast<int>(keys.begin - tile.first_key), static_cast<int>(keys.end - tile.first_key)};
}

// One warp per row. Keys that the query does not see get probability 0.
template <typename T>
__global__ void softmax(View<const float> scores, View<const T> sinks, View<const int32_t> offsets, Tile tile,
                        ops::AttentionShape shape, View<T> probabilities, View<float> log_sum_exp) {
  const int64_t row = int64_t{blockIdx.x} * kRowsPerBlock + threadIdx.x / kWarpSize;
  if (row >= scores.rows) return;
  const int lane = static_cast<int>(threadIdx.x) % kWarpSize;
  const Query query = query_of(row, tile, shape, offsets);
  const float* score = scores.row(row);
  const float sink = sink_of(sinks, query.head);

  float largest = sink;
  for (int key = query.begin + lane; key < query.end; key += kWarpSize) {
    largest = fmaxf(largest, capped(score[key], shape));
  }
  largest = warp_reduce(largest, Max{});
  float total = 0;
  for (int key = query.begin + lane; key < query.end; key += kWarpSize) {
    total += expf(capped(score[key], shape) - largest);
  }
  total = warp_reduce(total, Add{}) + expf(sink - largest);

  const float inverse = 1 / total;
  for (int key = lane; key < scores.columns; key += kWarpSize) {
    const bool seen = key >= query.begin && key < query.end;
    probabilities.row(row)[key] = T(seen ? expf(capped(score[key], shape) - largest) * inverse : 0.0F);
  }
  if (lane == 0) log_sum_exp.row(query.token)[query.head] = largest + logf(total);
}

// dscores is the gradient of q . k.
template <typename T>
__global__ void softmax_backward(View<const float> scores, View<const float> dprobabilities,
                                 View<const float> log_sum_exp, View<const T> sinks,
                                 View<const int32_t> offsets, Tile tile, ops::AttentionShape shape,
                                 View<T> probabilities, View<T> dscores) {
  const int64_t row = int64_t{blockIdx.x} * kRowsPerBlock + threadIdx.x / kWarpSize;
  if (row >= scores.rows) return;
  const int lane = static_cast<int>(threadIdx.x) % kWarpSize;
  const Query query = query_of(row, tile, shape, offsets);
  const float* score = scores.row(row);
  const float* dp = dprobabilities.row(row);
  const float log_total = log_sum_exp.row(query.token)[query.head];

  // The rounded logarithm leaves the probabilities' sum a little off 1, so they are normalised again.
  float total = 0;
  float weighted = 0;
  for (int key = query.begin + lane; key < query.end; key += kWarpSize) {
    const float p = expf(capped(score[key], shape) - log_total);
    total += p;
    weighted += p * dp[key];
  }
  const float inverse = 1 / (warp_reduce(total, Add{}) + expf(sink_of(sinks, query.head) - log_total));
  const float mean = warp_reduce(weighted, Add{}) * inverse;

  for (int key = lane; key < scores.columns; key += kWarpSize) {
    const bool seen = key >= query.begin && key < query.end;
    const float p = seen ? expf(capped(score[key], shape) - log_total) * inverse : 0.0F;
    probabilities.row(row)[key] = T(p);
    dscores.row(row)[key] = T(seen ? p * (dp[key] - mean) * slope_of_capped(score[key], shape) : 0.0F);
  }
}

}  // namespace strata::cuda::tiled
