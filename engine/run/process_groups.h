#pragma once

#include <array>
#include <memory>
#include <optional>
#include <set>
#include <span>

#include "core/communicator.h"
#include "core/compressed_sum.h"
#include "parallel/program.h"

namespace strata::engine {

// A rank's communicator for each of its process groups. All ranks make the same calls.
class ProcessGroups {
 public:
  // Keeps a reference to `device`.
  ProcessGroups(Device& device, const RankPlan& rank_plan, RankGroup& world);

  // NCCL takes device memory for a peer when it first sends to it or receives from it. This does both now,
  // for each peer of the program's exchanges and compressed sums that is new.
  void connect_peers(const Program& program);

  // What all that has taken of a GPU.
  int64_t device_bytes() const { return device_bytes_; }

  Communicator& operator[](ProcessGroup process_group) const {
    return *communicators_[static_cast<int>(process_group)];
  }

  // For a process group that RankPlan::compresses.
  const CompressedSum& compressed(ProcessGroup process_group) const {
    return compressed_[static_cast<int>(process_group)].value();
  }

 private:
  using Direction = std::pair<int, bool>;  // the peer, and whether this rank sends

  void greet(Communicator& communicator, std::span<const Direction> directions);

  Device& device_;
  std::array<std::shared_ptr<Communicator>, kProcessGroupCount> communicators_;
  std::array<std::optional<CompressedSum>, kProcessGroupCount> compressed_;
  std::array<std::set<Direction>, kProcessGroupCount> connected_;
  int64_t device_bytes_ = 0;
};

}  // namespace strata::engine
