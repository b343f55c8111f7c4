#pragma once

// From q . k to a score, in fp32's full precision.

#include <cuda_runtime.h>

#include <cmath>

#include "core/cuda/view.h"
#include "core/ops.h"

namespace strata::cuda {

__device__ inline float capped(float product, const ops::AttentionShape& shape) {
  return shape.cap > 0 ? shape.cap * tanhf(product * shape.scale / shape.cap) : product * shape.scale;
}

__device__ inline float slope_of_capped(float product, const ops::AttentionShape& shape) {
  const float share = shape.cap > 0 ? tanhf(product * shape.scale / shape.cap) : 0;
  return shape.scale * (1 - share * share);
}

// A head without a sink has one that takes nothing.
template <typename T>
__device__ float sink_of(const View<const T>& sinks, int64_t head) {
  return sinks.data == nullptr ? -INFINITY : static_cast<float>(sinks.data[head]);
}

}  // namespace strata::cuda
