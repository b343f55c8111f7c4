#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "core/communicator.h"

namespace strata::cpu {

// Collectives on host memory, made of a group's transfers. Each value is reduced by one rank, in order of
// rank, so its bits depend neither on timing nor on the shares. Each rank sends what a ring would.
class HostCollectives {
 public:
  explicit HostCollectives(RankGroup& group);

  // Returns when this rank's part is done.
  void run(const Collective& collective);

 private:
  using Offsets = std::vector<int64_t>;

  void gather(ConstTensor shard, Tensor full, const Offsets& offsets, std::string_view purpose);
  void reduce(ConstTensor full, Tensor shard, const Offsets& offsets, Reduction reduction,
              std::string_view purpose);
  void scatter(Tensor full, const Offsets& offsets, int root, std::string_view purpose);

  RankGroup& group_;
  int64_t slot_bytes_;
  std::unique_ptr<std::byte[]> slots_;  // one for each rank's values on their way to being reduced
};

}  // namespace strata::cpu
