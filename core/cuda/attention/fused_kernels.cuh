#pragma once

// Kernels that translate between Strata's operands and what cuDNN reads and writes.

#include <cuda_runtime.h>

#include <cstdint>

#include "core/cuda/attention/cudnn_graph.h"
#include "core/cuda/view.h"

namespace strata::cuda::fused {

constexpr int kThreads = 256;

struct Strides {
  int64_t of[cudnn::kOperands];
};

// token_offsets: [documents + 1]. offsets: [operands, batch + 1], in elements from token 0.
// lengths: [batch]. Entries past the last document describe empty ones. One block.
__global__ void index_documents(View<const int32_t> token_offsets, Strides strides, View<int64_t> offsets,
                                View<int32_t> lengths) {
  const int64_t documents = token_offsets.columns - 1;
  const int32_t* start = token_offsets.data;
  for (int64_t index = threadIdx.x; index < offsets.columns; index += kThreads) {
    const int64_t token = start[index < documents ? index : documents];
#pragma unroll
    for (int operand = 0; operand < cudnn::kOperands; ++operand) {
      offsets.row(operand)[index] = token * strides.of[operand];
    }
    if (index < lengths.columns)
      lengths.data[index] = index < documents ? start[index + 1] - start[index] : 0;
  }
}

// by_head: [batch * heads, length]. by_token: [T, heads]. One block per row of by_head.
__global__ void statistics_by_token(View<const int32_t> token_offsets, View<const float> by_head,
                                    View<float> by_token) {
  const int32_t* start = token_offsets.data + blockIdx.x / by_token.columns;
  const int64_t head = blockIdx.x % by_token.columns;
  for (int64_t token = threadIdx.x; token < start[1] - start[0]; token += kThreads) {
    by_token.row(start[0] + token)[head] = by_head.row(blockIdx.x)[token];
  }
}

// The reverse, with zeros for padding.
__global__ void statistics_by_head(View<const int32_t> token_offsets, View<const float> by_token,
                                   View<float> by_head) {
  const int64_t document = blockIdx.x / by_token.columns;
  const int64_t head = blockIdx.x % by_token.columns;
  const int32_t* start = token_offsets.data + document;
  const int64_t length = document < token_offsets.columns - 1 ? start[1] - start[0] : 0;
  for (int64_t token = threadIdx.x; token < by_head.columns; token += kThreads) {
    by_head.row(blockIdx.x)[token] = token < length ? by_token.row(start[0] + token)[head] : 0.0F;
  }
}

}  // namespace strata::cuda::fused
