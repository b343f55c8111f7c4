#pragma once

// What the fused attention's kernels have in common.
//
// Each works on a matrix of scores that it never stores. A block owns some rows of it, which are queries or,
// transposed, keys. Their vectors stay in shared memory, while those of the columns stream past, a step at a
// time. Tiles pay no heed to the borders of documents, so short documents waste little.

#include <cmath>

#include "core/cuda/attention/mask.cuh"
#include "core/cuda/kernels/curve.cuh"
#include "core/cuda/warp_products.cuh"
#include "core/ops.h"

namespace strata::cuda::fused {

// Heads are padded with zeros to kKeySize and kValueSize. Where a row's results would not fit in registers,
// kSlices warps each compute its scores, and one slice of those results.
template <int KeySize, int ValueSize, int Rows, int WarpRows, int Step, int Slices = 1>
struct Tiling {
  static constexpr int kKeySize = KeySize, kValueSize = ValueSize;
  static constexpr int kRows = Rows, kWarpRows = WarpRows, kStep = Step, kSlices = Slices;
  static constexpr int kKeySlice = kKeySize / kSlices, kValueSlice = kValueSize / kSlices;
  static constexpr int kThreads = kRows / kWarpRows * kSlices * kWarpSize;

  static constexpr int kResidentBlocks = 0;  // that a multiprocessor must have registers for; 0: no demand

  using Products = WarpProducts;
  using Scores = Fragment<kWarpRows, kStep>;

  // This warp's first row within the block's, and its slice.
  __device__ __forceinline__ static int warp_row() {
    return static_cast<int>(threadIdx.x / kWarpSize % (kRows / kWarpRows) * kWarpRows);
  }
  __device__ __forceinline__ static int slice() {
    return static_cast<int>(kSlices == 1 ? 0 : threadIdx.x / kWarpSize / (kRows / kWarpRows));
  }
};

// ops::AttentionShape, as the kernels want it. They take exponentials and logarithms to base 2.
struct Shape {
  explicit Shape(const ops::AttentionShape& shape)
      : window(shape.window),
        heads(static_cast<int>(shape.heads)),
        group(static_cast<int>(shape.heads / shape.kv_heads)),
        key_size(static_cast<int>(shape.head_size)),
        value_size(static_cast<int>(shape.value_size)),
        scale(shape.scale),
        to_tanh(shape.cap > 0 ? shape.scale / shape.cap : 0),
        to_exponent((shape.cap > 0 ? shape.cap : shape.scale) * kLog2E) {}

  int64_t window;
  int heads, group, key_size, value_size;
  float scale;
  float to_tanh;      // multiplies q . k inside the cap's tanh; 0 without a cap
  float to_exponent;  // multiplies q . k, or that tanh
};

// The columns that each of a block's rows meets. It lies in shared memory.
template <typename Tiles>
struct Mask {
  Span spans[Tiles::kRows];

  // The whole block calls it, and then passes a barrier. Rows past the last token repeat its span.
  template <typename SpanOf>
  __device__ __forceinline__ void fill(int first_row, int tokens, const SpanOf& span_of) {
    static_assert(Tiles::kRows <= Tiles::kThreads);
    const auto row = static_cast<int>(threadIdx.x);
    if (row < Tiles::kRows) spans[row] = span_of(min(first_row + row, tokens - 1));
    __syncthreads();
  }

  // Where the block's steps start, and where they end.
  __device__ __forceinline__ Span steps() const {
    return {spans[0].begin / Tiles::kStep * Tiles::kStep, spans[Tiles::kRows - 1].end};
  }

  // Whether the step that starts at `column` has work for this warp.
  __device__ __forceinline__ bool meets(int column) const {
    return !Tiles::Products::kWarpsWorkAlone ||
           (column + Tiles::kStep > top().begin && column < bottom().end);
  }

  // Sets the scores that a row does not meet to minus infinity.
  __device__ __forceinline__ void apply(typename Tiles::Scores& scores, int column) const {
    if (column >= bottom().begin && column + Tiles::kStep <= top().end) return;
    scores.for_each([&](float& score, int i, int j) {
      const Span span = spans[Tiles::warp_row() + scores.row(i)];
      const auto into_span = static_cast<unsigned>(column + scores.column(j) - span.begin);
      score = into_span < static_cast<unsigned>(span.end - span.begin) ? score : -INFINITY;
    });
  }

  __device__ __forceinline__ const Span& top() const { return spans[Tiles::warp_row()]; }
  __device__ __forceinline__ const Span& bottom() const {
    return spans[Tiles::warp_row() + Tiles::kWarpRows - 1];
  }
};

// After it, each thread sees what any has started to copy, and all have finished with what they read before.
template <typename Tiles>
__device__ __forceinline__ void await_tiles() {
  finish_copies();
  Tiles::Products::publish_tiles();
  __syncthreads();
}

// The head and the first query of this block. Later queries have more keys, so they start first.
struct QueryBlock {
  int head, first_query;
};

template <typename Tiles>
__device__ __forceinline__ QueryBlock query_block(const Shape& shape) {
  return {static_cast<int>(blockIdx.x % shape.heads),
          static_cast<int>((gridDim.x - 1 - blockIdx.x) / shape.heads * Tiles::kRows)};
}

}  // namespace strata::cuda::fused
