#pragma once

// Blocks that only other hosts have. In each round, a collective, a rank may ask for some and serves others.

#include <vector>

#include "checkpoint/block_source.h"
#include "core/rank_group.h"

namespace strata::checkpoint {

class RemoteCopies {
 public:
  using Holders = std::function<std::vector<int>(int64_t file)>;  // the other hosts' ranks that see it

  // Keeps references to the first two.
  RemoteCopies(RankGroup& ranks, const Manifest& manifest, LocalCopies own, Holders holders)
      : ranks_(ranks), manifest_(manifest), own_(std::move(own)), holders_(std::move(holders)) {}

  // Fills what it can of what is still open, which fits in one buffer. Waits until each other rank is in one
  // of these two.
  void fetch(std::span<BlockRequest> requests);

  // Serves the others until all have called this.
  void finish();

 private:
  struct Ask {
    BlockId id;
    int64_t server = 0;
  };

  // Gives whether anyone asked for anything. `requests` line up with `asks`.
  bool run_round(const std::vector<Ask>& asks, const std::vector<BlockRequest*>& requests);
  void serve(int rank, const std::vector<Ask>& asks);

  RankGroup& ranks_;
  const Manifest& manifest_;
  LocalCopies own_;
  Holders holders_;
  IoBuffer buffer_;
};

}  // namespace strata::checkpoint
