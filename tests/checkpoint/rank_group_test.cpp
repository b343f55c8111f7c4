#include <gtest/gtest.h>

#include "core/rank_tree.h"
#include "tests/checkpoint/thread_ranks.h"

namespace strata {
namespace {

TEST(RankTree, ReachesEveryRankOnceAndInOrderThroughFewLevels) {
  for (const int ranks : {1, 2, 5, 6, 22, 23, 100, 4096}) {
    int next = 0;
    const std::function<int(int)> visit = [&](int rank) {
      EXPECT_EQ(rank, next++);
      const TreeNode node(rank, ranks);
      int height = 0;
      for (const int child : node.children) {
        EXPECT_EQ(TreeNode(child, ranks).parent, rank);
        height = std::max(height, visit(child) + 1);
      }
      EXPECT_EQ(node.height, height);
      return height;
    };
    EXPECT_LE(visit(0), 6);
    EXPECT_EQ(next, ranks);
  }
}

TEST(RankGroup, CollectivesKeepTheOrderOfRanks) {
  constexpr int kRanks = 23;
  const auto text_of = [](int rank) {
    return std::string(rank / 3 % 4 * 21, static_cast<char>('a' + rank / 7));
  };
  on_threads(kRanks, [&](RankGroup& ranks) {
    std::vector<std::string> expected(kRanks);
    for (int rank = 0; rank < kRanks; ++rank) expected[rank] = text_of(rank);
    const std::string own = text_of(ranks.rank());
    EXPECT_EQ(ranks.all_gather(own), expected);
    EXPECT_EQ(ranks.gather(own), ranks.rank() == 0 ? expected : std::vector<std::string>());
    EXPECT_EQ(ranks.first_given(own), text_of(3));
    EXPECT_EQ(ranks.from_first(own), "");
    EXPECT_EQ(ranks.sum(ranks.rank()), kRanks * (kRanks - 1) / 2);
    std::vector<int> alike;
    for (int rank = kRanks - 1; rank >= 0; --rank) {
      if (rank % 2 == ranks.rank() % 2) alike.push_back(rank);
    }
    EXPECT_EQ(ranks.subset(alike)->from_first(std::to_string(ranks.rank())), std::to_string(alike.front()));
  });
}

}  // namespace
}  // namespace strata
