#pragma once

#include <vector>

#include "core/range.h"

namespace strata {

// A rank's place in the tree along which control messages and heartbeats travel. Rank 0 is the root, and each
// subtree is a run of ranks that starts with its own root. No rank has more than five neighbours.
struct TreeNode {
  static constexpr int kMostChildren = 4;

  TreeNode(int rank, int ranks) {
    for (Range subtree = {0, ranks};;) {
      const auto below = [&](int child) {
        return part_of(subtree.count - 1, kMostChildren, child).from(-subtree.first - 1);
      };
      if (subtree.first == rank) {
        for (int child = 0; child < kMostChildren; ++child) {
          if (!below(child).empty()) children.push_back(static_cast<int>(below(child).first));
        }
        for (int64_t size = subtree.count; size > 1; size = divide_up(size - 1, kMostChildren)) ++height;
        return;
      }
      parent = static_cast<int>(subtree.first);
      int child = 0;
      while (!below(child).holds(rank)) ++child;
      subtree = below(child);
    }
  }

  int parent = -1;
  std::vector<int> children;  // in rising order
  int height = 0;             // of its subtree; a leaf's is 0
};

}  // namespace strata
