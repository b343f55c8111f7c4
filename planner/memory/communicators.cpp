#include "planner/memory/communicators.h"

#include <algorithm>

#include "core/dtype.h"

namespace strata::planner {
namespace {

// As NCCL's users report them: for a communicator of four A100s with NVLink (NVIDIA/nccl issue 964), and for
// each of an H100's seven peers (issue 1685).
constexpr int64_t kGroupBytes = 688 * kMiB, kPeerBytes = 480 * kMiB;

// Those grow with NCCL's channels, of which it opens 24 or 32 over an NVSwitch, and a few over PCIe. No card
// with less memory than an A100 has such a switch.
constexpr int64_t kLeastBytesWithSwitch = 36 * 1024 * kMiB;
constexpr int64_t kPartWithoutSwitch = 4;

}  // namespace

int64_t Communicators::bytes(const Card& card) const {
  const int64_t all = groups * kGroupBytes + near_peers * kPeerBytes;
  return card.is_cpu() ? 0 : card.memory_bytes < kLeastBytesWithSwitch ? all / kPartWithoutSwitch : all;
}

// Process groups of the same ranks on the same stream share a communicator.
Communicators communicators_of(const Settings& settings, const Surroundings& around) {
  if (around.ranks == 1) return {};
  const int others = std::min(around.node_ranks, around.ranks) - 1;
  // Activations pass to the next rank, and gradients to any.
  if (settings.order == Order::round_robin) return {2, others + std::min(others, 2)};

  const int replicas = around.stage_ranks / around.tensor;
  const int sharers = settings.zero == 0 ? 1
                      : settings.shard_group == 0
                          ? replicas
                          : std::clamp(settings.shard_group / around.tensor, 1, replicas);
  const bool is_split = around.tensor > 1;
  const int degree = settings.expert;
  const bool gathers_apart = settings.zero == 3 && (is_split || degree > 1);
  Communicators own = {.groups = 1};  // of the whole job
  for (const bool has : {around.stage_ranks > 1, is_split, sharers > 1 && sharers < around.stage_ranks,
                         sharers < replicas && (is_split || sharers > 1), gathers_apart && sharers > 1})
    own.groups += has ? 1 : 0;
  // To exchange tokens; to shard the experts, and to gather them; and to sum their copies, unless those lie
  // as the others do.
  for (const bool has :
       {true, sharers > degree, gathers_apart && sharers > degree, sharers < degree && degree < replicas})
    own.groups += has && degree > 1 ? 1 : 0;
  if (around.stage_ranks < around.node_ranks) own.near_peers = std::min({around.stages - 1, others, 2});
  if (around.transport == Transport::fp32) return own;
  // In a compressed sum a rank sends to each member on its node. They are every `step`-th of `span` replicas.
  const int near = std::clamp(around.node_ranks / around.tensor, 1, replicas);
  const auto add_sum = [&](int step, int span) {
    if (span > near || around.ranks == around.node_ranks)
      own.near_peers += std::max(std::min(span, near) / step - 1, 0);
  };
  add_sum(1, sharers);
  add_sum(sharers, replicas);
  if (degree > 1) add_sum(degree, std::max(sharers, degree));
  if (degree > sharers) add_sum(degree, replicas);
  return own;
}

}  // namespace strata::planner
