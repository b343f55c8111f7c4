#pragma once

// Sums of fp32 vectors over a communicator whose members lie on several nodes, in fewer bits between those.
//
// Each member owns a shard. On each node one member *carries* that shard: it adds up the node's terms in
// fp32, and sends one compressed message to the owner, who carries it on its own node and adds all in fp32.
// An all-reduce then sends the compressed sum back the same way, and the owner too keeps what that message
// holds. So a value is rounded once in a reduce-scatter and twice in an all-reduce, however many members
// there are.

#include <cstdint>
#include <span>
#include <vector>

#include "core/communicator.h"
#include "core/transport.h"

namespace strata {

// Calls follow the rules of Communicator. Tensors start at multiples of 16 bytes, and their sizes and the
// shares are multiples of kMessageBlock.
class CompressedSum {
 public:
  struct Call {
    // Device memory that it overwrites, of the same size on all members and at least `least_staging_bytes`.
    // With less than the whole sum needs, it works in rounds, which changes no bit.
    std::span<std::byte> staging;
    uint32_t seed = 0;  // of the rounding; it should differ between members, and between calls
    Stream& stream;
  };

  // `nodes` has a number for each member's node, and not all are equal. Keeps a reference to `communicator`.
  CompressedSum(Communicator& communicator, Transport format, std::span<const int> nodes);

  static constexpr int64_t least_staging_bytes(int64_t members) { return 256 * members; }

  // Those whom this member sends to and receives from.
  std::vector<int> peers() const;

  // As Communicator's, but with a share for each member.
  void reduce_scatter(ConstTensor full, Tensor shard, std::span<const int64_t> shares,
                      const Call& call) const;
  void all_reduce(Tensor x, const Call& call) const;

 private:
  class Round;

  // How many elements of each shard a round takes.
  int64_t round_elements(int64_t staging_bytes) const;

  Communicator& communicator_;
  Transport format_;
  std::vector<int> neighbours_;    // the other members of this node
  std::vector<int> carriers_;      // on this node, of each member's shard
  std::vector<int> carried_;       // the members of other nodes whose shards this one carries
  std::vector<int> far_carriers_;  // of this member's shard, on each other node

  // The most that any member stages in a round: pieces in fp32, and messages.
  int64_t most_terms_ = 0, most_messages_ = 0;
};

}  // namespace strata
