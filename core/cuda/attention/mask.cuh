#pragma once

// Which keys a query sees, and which queries see a key. Both are tokens of the micro-batch.

#include <cuda_runtime.h>

#include <cstdint>

#include "core/cuda/view.h"

namespace strata::cuda {

// From one token to the next, neither end of its span ever moves back.
struct Span {
  int begin, end;
};

// offsets: as ops::Documents has them.
__device__ inline Span document_of(int token, const View<const int32_t>& offsets) {
  int low = 0, high = static_cast<int>(offsets.columns) - 1;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    (offsets.data[middle] <= token ? low : high) = middle;
  }
  return {offsets.data[low], offsets.data[high]};
}

__device__ inline Span keys_seen_by(int query, const View<const int32_t>& offsets, int64_t window) {
  const int begin = document_of(query, offsets).begin;
  return {window > 0 && window <= query - begin ? query + 1 - static_cast<int>(window) : begin, query + 1};
}

__device__ inline Span queries_that_see(int key, const View<const int32_t>& offsets, int64_t window) {
  const int end = document_of(key, offsets).end;
  return {key, window > 0 && window < end - key ? key + static_cast<int>(window) : end};
}

}  // namespace strata::cuda
