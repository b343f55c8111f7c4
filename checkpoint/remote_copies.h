#pragma once

// Blocks that only other hosts have. In each round, a collective, a rank may ask for some and serves others.

#include <vector>

#include "checkpoint/block_source.h"
#include "core/rank_group.h"

namespace strata::checkpoint {

class RemoteCopies {
 public:
  // Keeps references to the first two. `holders` has, for each file, the other hosts' ranks that see it.
  RemoteCopies(RankGroup& ranks, const Manifest& manifest, LocalCopies own,
               std::vector<std::vector<int>> holders)
      : ranks_(ranks), manifest_(manifest), own_(std::move(own)), holders_(std::move(holders)) {}

  // Fills what it can of what is still open, which fits in one buffer. Waits until each other rank is in one
  // of these two.
  void fetch(std::span<BlockRequest> requests);

  // Serves the others until all have called this.
  void finish();

 private:
  struct Ask {
    BlockId id;
    int32_t server = 0;
  };

  // Gives whether anyone asked for anything. `requests` line up with `asks`.
  bool run_round(const std::vector<Ask>& asks, const std::vector<BlockRequest*>& requests);
  void serve(int rank, const std::vector<Ask>& asks);

  RankGroup& ranks_;
  const Manifest& manifest_;
  LocalCopies own_;
  std::vector<std::vector<int>> holders_;
  IoBuffer buffer_;
};

}  // namespace strata::checkpoint
