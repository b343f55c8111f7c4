// How the tiled attention divides its work, at real sizes. The kernels themselves are in the conformance
// suite.

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "core/cuda/attention/tiles.h"
#include "core/random.h"

namespace strata::cuda {
namespace {

struct MicroBatch {
  std::vector<int32_t> offsets{0};
  int64_t max_length;

  MicroBatch(int64_t tokens, int64_t shortest, int64_t longest) : max_length(longest) {
    while (offsets.back() < tokens) {
      const int64_t length =
          shortest + static_cast<int64_t>(random_bits(0, offsets.size()) % (longest - shortest + 1));
      offsets.push_back(static_cast<int32_t>(std::min(offsets.back() + length, tokens)));
    }
  }

  int64_t tokens() const { return offsets.back(); }

  ops::Documents documents() const {
    return {ConstTensor::vector(nullptr, DType::i32, std::ssize(offsets)), offsets.data(), max_length};
  }

  int64_t start_of_document(int64_t token) const {
    return *(std::upper_bound(offsets.begin(), offsets.end(), token) - 1);
  }
};

std::vector<MicroBatch> micro_batches() {
  return {{1, 1, 1},        {300, 1, 300},       {16384, 1, 1},    {16384, 1, 40},
          {16000, 1, 2048}, {16384, 2048, 2048}, {5000, 100, 100}, {131072, 131072, 131072},
          {65536, 1, 30000}};
}

ops::AttentionBackward backward_op(const ops::AttentionShape& shape, const MicroBatch& batch) {
  return {.shape = shape,
          .documents = batch.documents(),
          .q = ConstTensor::matrix(nullptr, DType::bf16, batch.tokens(), shape.heads * shape.head_size)};
}

TEST(Tiles, HoldEveryKeyThatTheirQueriesSeeAndFitTheirBuffer) {
  for (const MicroBatch& batch : micro_batches()) {
    for (const int64_t window : {0, 1, 500}) {
      const ops::AttentionShape shape{64, 8, 128, window};
      ScratchSpace scratch;
      const TiledBuffers buffers = cut_buffers(backward_op(shape, batch), scratch);
      int64_t next = 0;
      for (const Tile& tile : cut_tiles(shape, batch.documents())) {
        ASSERT_EQ(tile.first_query, next);
        const int64_t first_seen =
            std::max(batch.start_of_document(next), window > 0 ? next - window + 1 : 0);
        ASSERT_LE(tile.first_key, first_seen);
        ASSERT_GT(tile.first_key, first_seen - kKeyMultiple);
        next += tile.queries;
        ASSERT_EQ(tile.first_key + tile.keys, next);
        ASSERT_LE(shape.heads * tile.queries * round_up(tile.keys, kKeyMultiple), buffers.scores.elements());
      }
      EXPECT_EQ(next, batch.tokens());
    }
  }
}

TEST(Tiles, ScratchGrowsNoFasterThanTheSequence) {
  const auto bytes = [](int64_t length) {
    ScratchSpace scratch;
    cut_buffers(backward_op({64, 8, 128}, MicroBatch(length, length, length)), scratch);
    return scratch.used_bytes();
  };
  for (int64_t length = 2048; length < 131072; length *= 2) EXPECT_LE(bytes(2 * length), 2 * bytes(length));
}

}  // namespace
}  // namespace strata::cuda
