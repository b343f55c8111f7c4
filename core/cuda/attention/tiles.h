#pragma once

// How the tiled attention divides its work and its scratch. Plain host arithmetic.

#include <cstdint>
#include <vector>

#include "core/cuda/context.h"
#include "core/ops.h"

namespace strata::cuda {

// A run of queries, which may span documents, and a run of keys that holds all that any of them sees.
struct Tile {
  int64_t first_query = 0;
  int64_t queries = 0;
  int64_t first_key = 0;
  int64_t keys = 0;
};

// Runs of keys start at, and rows of scores are padded to, a multiple of this, which cuBLAS is fastest with.
constexpr int64_t kKeyMultiple = 8;

// Covers every token once, in order. Reads the offsets on the host.
std::vector<Tile> cut_tiles(const ops::AttentionShape& shape, const ops::Documents& documents);

// "Grouped" matrices are [kv_heads * T * group, a head], where group = heads / kv_heads: all queries that
// share a key/value head are the rows of one matrix, so one batched product serves a tile. With a
// group of one, products read q and dy where they lie, as they do k and v, and those two buffers are empty.
struct TiledBuffers {
  Tensor q;              // grouped
  Tensor result;         // grouped: y, or dq
  Tensor scores;         // fp32, room for the largest tile
  Tensor probabilities;  // as scores, in the working dtype

  // Backward only.
  Tensor dy;              // grouped
  Tensor dprobabilities;  // as scores
  Tensor dscores;         // as probabilities
  Tensor dk, dv;          // [kv_heads * T, a head] fp32
};

TiledBuffers cut_buffers(const ops::Attention& op, ScratchSpace& scratch);
TiledBuffers cut_buffers(const ops::AttentionBackward& op, ScratchSpace& scratch);

}  // namespace strata::cuda
