#pragma once

// The walks that carry the state from chunk to chunk, and its gradient back. chunk_terms.cuh has the
// notation.
//
// A warp keeps 16 columns of S in its registers, in fp32. It works on the transposes of all equations, in
// which each product's result is the next one's left factor, so warps exchange nothing.

#include "core/cuda/delta/chunk_terms.cuh"

namespace strata::cuda::delta::chunked {

constexpr int kWalkThreads = kSlice / 16 * kWarpSize;

// What a walk reads of one chunk. The next chunk's loads while this one's is used.
struct Stage {
  KeyTile q, k;
  MixingTile mixing;
  SliceTile x;  // v, or dy
  Factors factors;
};

constexpr size_t kWalkSharedBytes = 2 * sizeof(Stage);

// A block walks one slice of a head's values over one segment of the chunks. Nothing passes through a chunk
// in which a document starts, so segments meet there: both walk that chunk, one for its results, and the
// other for the state that leaves it. The bits do not depend on where they meet.
struct Walk {
  Heads heads;
  int head, slice, segment;
  int low, high;  // the chunks at its borders; the last segment's `high` is past the end
  int last;       // the last chunk in it

  __device__ __forceinline__ Walk(unsigned block, int segments, Heads all, const View<const int32_t>& offsets,
                                  int64_t tokens)
      : heads(all),
        head(static_cast<int>(block / kSlices % all.values)),
        slice(static_cast<int>(block % kSlices)),
        segment(static_cast<int>(block / kSlices / all.values)) {
    const auto chunks = static_cast<int>(divide_up(tokens, kChunk));
    const auto border = [&](int index) {
      return document_of(static_cast<int>(tokens * index / segments), offsets).begin / kChunk;
    };
    low = border(segment);
    high = segment + 1 < segments ? border(segment + 1) : chunks;
    last = min(high, chunks - 1);
  }

  // This warp's first value.
  __device__ static int in_slice() { return static_cast<int>(threadIdx.x / kWarpSize * 16); }

  // Writes this warp's strip of the slice's record.
  template <int kColumns>
  __device__ __forceinline__ void save(const RoundedStrip<kColumns>& x, const View<float>& records,
                                       int chunk) const {
    record_in<SquaresTile<kSlice, kColumns>>(records, heads.record(chunk, head) * kSlices + slice)
        .put(x, in_slice());
  }

  // Writes this warp's columns of the chunk's tokens, if `wanted`.
  __device__ __forceinline__ void write(const RoundedStrip<kChunk>& x, const View<Bf16>& y, int chunk,
                                        bool wanted) const {
    store_transposed(x, y, chunk * kChunk, head * kSize + slice * kSlice + in_slice(),
                     wanted ? static_cast<int>(y.rows) - chunk * kChunk : 0);
  }

  // Calls action(its Stage, chunk) for the chunks from `from` to `to`.
  template <bool kWithQueries, typename Action>
  __device__ __forceinline__ void for_each_chunk(int from, int to, const View<const Bf16>& q,
                                                 const View<const Bf16>& k, const View<const Bf16>& x,
                                                 const View<const float>& mixing,
                                                 const View<const float>& terms, const Action& action) const {
    auto* stages = static_cast<Stage*>(dynamic_shared_memory());
    const int step = from <= to ? 1 : -1, key_column = head / heads.group * kSize;
    const auto start = [&](Stage& stage, int chunk) {
      stage.k.start_load<kWalkThreads>(k, chunk * kChunk, key_column, kSize);
      stage.x.start_load<kWalkThreads>(x, chunk * kChunk, head * kSize + slice * kSlice, kSlice);
      if (kWithQueries) stage.q.start_load<kWalkThreads>(q, chunk * kChunk, key_column, kSize);
      start_load<kWalkThreads>(stage.mixing, mixing, heads.record(chunk, head));
      start_load<kWalkThreads>(stage.factors, terms, heads.record(chunk, head));
    };
    start(stages[from & 1], from);
    for (int chunk = from; chunk != to + step; chunk += step) {
      await_tiles();
      // The last chunk loads twice, since a branch would keep the loads' arithmetic from overlapping
      // products.
      start(stages[~chunk & 1], chunk == to ? to : chunk + step);
      action(stages[chunk & 1], chunk);
    }
    finish_copies();
  }
};

// U, from the state before the chunk.
__device__ __forceinline__ Strip<kChunk> updates_of(Stage& stage, const RoundedStrip<kSize>& state) {
  Strip<kChunk> u;
  multiply<As::transposed>(u, state, stage.k);
  scale_columns(u, stage.factors.recall);
  const auto v = strip_of<kChunk, As::transposed>(stage.x, 0, Walk::in_slice());
  u.for_each([&](float& each, int i, int j) { each = value_of(v, i, j) - each; });
  scale_columns(u, stage.factors.beta);
  multiply<As::is, Part::upper>(u, RoundedFragment(u), stage.mixing);
  return u;
}

__device__ __forceinline__ void advance(Strip<kSize>& state, Stage& stage, Strip<kChunk> u) {
  const float kept = stage.factors.kept;
  state.for_each([&](float& each, int, int) { each *= kept; });
  scale_columns(u, stage.factors.write);
  multiply<As::is>(state, RoundedFragment(u), stage.k);
}

__global__ void __launch_bounds__(kWalkThreads)
    walk_forward(View<const Bf16> q, View<const Bf16> k, View<const Bf16> v, View<const float> mixing,
                 View<const float> terms, View<const int32_t> offsets, Heads heads, int segments,
                 View<Bf16> y) {
  const Walk walk(blockIdx.x, segments, heads, offsets, v.rows);
  if (walk.low == walk.last && walk.segment > 0) return;
  Strip<kSize> state;
  walk.for_each_chunk<true>(walk.low, walk.last, q, k, v, mixing, terms, [&](Stage& stage, int chunk) {
    const RoundedFragment before(state);
    Strip<kChunk> u = updates_of(stage, before), result;
    multiply<As::transposed>(result, before, stage.q);
    scale_columns(result, stage.factors.read);
    multiply<As::transposed, Part::lower>(result, RoundedFragment(u), stage.mixing);
    advance(state, stage, u);
    walk.write(RoundedFragment(result), y, chunk, chunk > walk.low || walk.segment == 0);
  });
}

// The two walks of the backward pass do not depend on each other, so they share a launch. One writes U and
// the state before each chunk. The other writes dV and the gradient of the state after each chunk:
//
//   dV = diag(beta) T^T (P^T dY + diag(f) K dS')
//   dS = e[last] dS' + Q^T diag(e) dY - K^T diag(e) dV
__global__ void __launch_bounds__(kWalkThreads)
    walk_both_ways(View<const Bf16> q, View<const Bf16> k, View<const Bf16> v, View<const Bf16> dy,
                   View<const float> mixing, View<const float> terms, View<const int32_t> offsets,
                   Heads heads, int segments, View<float> u, View<float> states, View<Bf16> dv,
                   View<float> dstates) {
  const Walk walk(blockIdx.x / 2, segments, heads, offsets, v.rows);
  Strip<kSize> state;
  if (blockIdx.x % 2 == 0) {
    if (walk.low == walk.last && walk.segment > 0) return;
    walk.for_each_chunk<false>(walk.low, walk.last, q, k, v, mixing, terms, [&](Stage& stage, int chunk) {
      const RoundedFragment before(state);
      Strip<kChunk> updates = updates_of(stage, before);
      advance(state, stage, updates);
      if (chunk == walk.low && walk.segment > 0) return;
      walk.save(before, states, chunk);
      walk.save(RoundedFragment(updates), u, chunk);
    });
    return;
  }

  if (walk.low == walk.high) return;
  walk.for_each_chunk<true>(walk.last, walk.low, q, k, dy, mixing, terms, [&](Stage& stage, int chunk) {
    const bool own = chunk < walk.high;
    const RoundedFragment after(state);
    if (own) walk.save(after, dstates, chunk);
    const auto own_dy = strip_of<kChunk, As::transposed>(stage.x, 0, Walk::in_slice());
    Strip<kChunk> gradient, scaled;
    multiply<As::transposed>(gradient, after, stage.k);
    scale_columns(gradient, stage.factors.write);
    multiply<As::is, Part::lower>(gradient, own_dy, stage.mixing);
    multiply<As::transposed, Part::upper>(gradient, RoundedFragment(gradient), stage.mixing);
    scale_columns(gradient, stage.factors.beta);
    walk.write(RoundedFragment(gradient), dv, chunk, own);

    const float kept = stage.factors.kept;
    state.for_each([&](float& each, int, int) { each *= kept; });
    scaled.for_each([&](float& each, int i, int j) { each = value_of(own_dy, i, j); });
    scale_columns(scaled, stage.factors.read);
    multiply<As::is>(state, RoundedFragment(scaled), stage.q);
    gradient.for_each([](float& each, int, int) { each = -each; });
    scale_columns(gradient, stage.factors.recall);
    multiply<As::is>(state, RoundedFragment(gradient), stage.k);
  });
}

}  // namespace strata::cuda::delta::chunked
