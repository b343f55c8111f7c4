// Launches the chunked gated delta rule, which chunk_terms.cuh explains.

#include <algorithm>
#include <limits>

#include "core/cuda/delta/chunk_gradients.cuh"
#include "core/cuda/delta/chunk_walks.cuh"
#include "core/cuda/delta/delta.h"
#include "core/cuda/launch.cuh"

namespace strata::cuda::delta::chunked {
namespace {

template <typename Record>
Tensor take_records(int64_t count, ScratchSpace& scratch) {
  STRATA_CHECK(count <= std::numeric_limits<int>::max());
  return scratch.take(DType::f32, count, sizeof(Record) / sizeof(float));
}

struct Buffers {
  int64_t records;
  Tensor terms, mixing;
  Tensor u, states, dstates, shares;

  Buffers(const ops::DeltaShape& shape, int64_t tokens, bool backward, ScratchSpace& scratch)
      : records(divide_up(tokens, kChunk) * shape.value_heads),
        terms(take_records<Terms>(records, scratch)),
        mixing(take_records<MixingTile>(records, scratch)) {
    if (!backward) return;
    u = take_records<UpdateTile>(records * kSlices, scratch);
    states = take_records<StateTile>(records * kSlices, scratch);
    dstates = take_records<StateTile>(records * kSlices, scratch);
    shares = take_records<Shares>(records * kSlices, scratch);
  }
};

Heads heads_of(const ops::DeltaShape& shape) {
  return {static_cast<int>(shape.value_heads), static_cast<int>(shape.value_heads / shape.key_heads)};
}

// Each segment walks one chunk more than its share.
int segments_of(const ops::Documents& documents, int64_t tokens) {
  constexpr int64_t kSegmentTokens = 16 * kChunk;
  return static_cast<int>(std::min(documents.count(), divide_up(tokens, kSegmentTokens)));
}

Geometry walks(int64_t count, const Heads& heads) {
  return {grid_of(count * heads.values * kSlices), dim3(kWalkThreads), kWalkSharedBytes};
}

void launch_terms(const ops::DeltaInputs& in, const ops::Documents& documents, const Heads& heads,
                  const Buffers& buffers, cudaStream_t stream) {
  launch("delta_terms", find_terms, {grid_of(buffers.records), dim3(kTermsThreads), sizeof(TermsShared)},
         stream, in.q, in.k, in.a, in.b, in.a_log, in.dt_bias, documents.offsets, heads, buffers.terms,
         buffers.mixing);
}

}  // namespace

bool takes(const ops::DeltaShape& shape, DType dtype) {
  return dtype == DType::bf16 && shape.key_size == kSize && shape.value_size == kSize;
}

void run(const ops::GatedDelta& op, ScratchSpace scratch, cudaStream_t stream) {
  const Heads heads = heads_of(op.shape);
  const int segments = segments_of(op.documents, op.y.rows);
  const Buffers buffers(op.shape, op.y.rows, false, scratch);
  launch_terms(op.in, op.documents, heads, buffers, stream);
  launch("delta_walk_forward", walk_forward, walks(segments, heads), stream, op.in.q, op.in.k, op.in.v,
         buffers.mixing, buffers.terms, op.documents.offsets, heads, segments, op.y);
}

void run(const ops::GatedDeltaBackward& op, const Tensor& gate_terms, ScratchSpace scratch,
         cudaStream_t stream) {
  const Heads heads = heads_of(op.shape);
  const int segments = segments_of(op.documents, op.dy.rows);
  const Buffers buffers(op.shape, op.dy.rows, true, scratch);
  launch_terms(op.in, op.documents, heads, buffers, stream);
  launch("delta_walk_both_ways", walk_both_ways, walks(2 * int64_t{segments}, heads), stream, op.in.q,
         op.in.k, op.in.v, op.dy, buffers.mixing, buffers.terms, op.documents.offsets, heads, segments,
         buffers.u, buffers.states, op.dv, buffers.dstates);
  launch("delta_chunk_gradients", find_gradients,
         {grid_of(buffers.records / heads.group), dim3(kGradientThreads), sizeof(GradientsShared)}, stream,
         op.in.q, op.in.k, buffers.u, op.dy, op.dv, buffers.states, buffers.dstates, buffers.terms, heads,
         op.dq, op.dk, buffers.shares);
  launch("delta_sum_shares", sum_shares, {grid_of(buffers.records), dim3(kChunk)}, stream, buffers.shares,
         buffers.terms, heads, gate_terms);
}

int64_t scratch_bytes(const ops::DeltaShape& shape, int64_t tokens, bool backward) {
  ScratchSpace scratch;
  const Buffers buffers(shape, tokens, backward, scratch);
  return scratch.used_bytes();
}

void preload_kernels() {
  preload(find_terms, sizeof(TermsShared));
  preload(walk_forward, kWalkSharedBytes);
  preload(walk_both_ways, kWalkSharedBytes);
  preload(find_gradients, sizeof(GradientsShared));
  preload(sum_shares);
}

}  // namespace strata::cuda::delta::chunked
