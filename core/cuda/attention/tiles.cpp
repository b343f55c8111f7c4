#include "core/cuda/attention/tiles.h"

#include <algorithm>

#include "core/error.h"

namespace strata::cuda {
namespace {

// The most keys that one query sees.
int64_t reach_of(const ops::AttentionShape& shape, const ops::Documents& documents) {
  const int64_t length = std::max<int64_t>(documents.max_length, 1);
  return shape.window > 0 ? std::min(shape.window, length) : length;
}

// Tall tiles need fewer launches; short ones compute fewer masked scores and need less scratch.
int64_t queries_per_tile(const ops::AttentionShape& shape, const ops::Documents& documents) {
  constexpr int64_t kScoresPerTile = int64_t{16} << 20;
  const int64_t reach = reach_of(shape, documents);
  const int64_t affordable = kScoresPerTile / (shape.heads * reach);
  const int64_t useful = std::clamp<int64_t>(reach / 2, 128, 512);
  return std::max<int64_t>(std::min(affordable, useful) / 32 * 32, 32);
}

template <typename AnyAttention>
TiledBuffers cut_forward_buffers(const AnyAttention& op, int64_t result_size, ScratchSpace& scratch) {
  const int64_t tokens = op.q.rows;
  const int64_t queries = std::min(queries_per_tile(op.shape, op.documents), tokens);
  const int64_t keys = std::min(queries + reach_of(op.shape, op.documents) + kKeyMultiple, tokens);
  TiledBuffers buffers;
  const int64_t copied_heads = op.shape.heads == op.shape.kv_heads ? 0 : op.shape.heads;
  buffers.q = scratch.take(op.q.dtype, copied_heads * tokens, op.shape.head_size);
  buffers.result = scratch.take(op.q.dtype, op.shape.heads * tokens, result_size);
  buffers.scores = scratch.take(DType::f32, op.shape.heads * queries, round_up(keys, kKeyMultiple));
  buffers.probabilities = scratch.take(op.q.dtype, buffers.scores.rows, buffers.scores.columns);
  return buffers;
}

}  // namespace

std::vector<Tile> cut_tiles(const ops::AttentionShape& shape, const ops::Documents& documents) {
  const int32_t* offsets = documents.host_offsets;
  const int64_t tokens = offsets[documents.count()];
  const int64_t height = queries_per_tile(shape, documents);
  std::vector<Tile> tiles;
  int64_t document = 0;
  for (int64_t first = 0; first < tokens; first += height) {
    while (offsets[document + 1] <= first) ++document;
    int64_t first_key = offsets[document];
    if (shape.window > 0) first_key = std::max(first_key, first - shape.window + 1);
    STRATA_CHECK(first - first_key < reach_of(shape, documents));
    first_key = first_key / kKeyMultiple * kKeyMultiple;
    const int64_t end = std::min(first + height, tokens);
    tiles.push_back({first, end - first, first_key, end - first_key});
  }
  return tiles;
}

TiledBuffers cut_buffers(const ops::Attention& op, ScratchSpace& scratch) {
  return cut_forward_buffers(op, op.shape.value_size, scratch);
}

TiledBuffers cut_buffers(const ops::AttentionBackward& op, ScratchSpace& scratch) {
  TiledBuffers buffers = cut_forward_buffers(op, op.shape.head_size, scratch);
  buffers.dy = scratch.take(op.q.dtype, buffers.q.rows, op.shape.value_size);
  buffers.dprobabilities = scratch.take(DType::f32, buffers.scores.rows, buffers.scores.columns);
  buffers.dscores = scratch.take(op.q.dtype, buffers.scores.rows, buffers.scores.columns);
  buffers.dk = scratch.take(DType::f32, op.shape.kv_heads * op.q.rows, op.shape.head_size);
  buffers.dv = scratch.take(DType::f32, op.shape.kv_heads * op.q.rows, op.shape.value_size);
  return buffers;
}

}  // namespace strata::cuda
