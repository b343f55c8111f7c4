#include "core/cuda/tile_order.h"

#include <set>
#include <utility>

#include "tests/support.h"

namespace strata::cuda {
namespace {

TEST(TileOrder, VisitsEachTileOnce) {
  for (const TileOrder order : {TileOrder{1, 1, 8}, {5, 3, 8}, {16, 2, 8}, {17, 9, 8}, {295, 224, 8}}) {
    std::set<std::pair<int, int>> visited;
    for (int tile = 0; tile < order.count(); ++tile) {
      const auto [row, column] = order.place(tile);
      ASSERT_TRUE(row >= 0 && row < order.rows && column >= 0 && column < order.columns) << tile;
      visited.emplace(row, column);
    }
    EXPECT_EQ(std::ssize(visited), order.rows * order.columns);
  }
}

}  // namespace
}  // namespace strata::cuda
