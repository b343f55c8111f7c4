#include "planner/memory/limits.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <utility>

#include "core/cpu/cpu_device.h"
#include "core/text.h"

namespace strata::planner {
namespace {

constexpr int64_t kGrowthBytes = 6 * kMiB, kReserveBytes = 64 * kMiB;
constexpr int64_t kGpuContextBytes = 512 * kMiB, kGpuLibraryBytes = 1024 * kMiB;
constexpr int64_t kSystemsPartOfHost = 16;

// From what the rank's machine offers, and the job's budgets.
RankLimits limits_of(const Worker& worker, int64_t device_bytes, int64_t host_bytes, int64_t reserve_bytes) {
  const Card& card = *worker.card;
  const Disk& disk = worker.group->nvme;
  if (card.is_cpu()) device_bytes = card.memory_bytes > 0 ? card.memory_bytes : INT64_MAX;
  device_bytes = std::max<int64_t>(device_bytes, 0);
  const int64_t disk_bytes = disk.read_rate > 0 && disk.bytes == 0 ? INT64_MAX : disk.bytes;
  return {.machine = {device_bytes, host_bytes, disk_bytes},
          .allowed = {std::min(device_bytes, card.budget_bytes),
                      std::min(host_bytes, worker.group->host_budget_bytes), disk_bytes},
          .reserve_bytes = reserve_bytes,
          .node = worker.node,
          .shares_host_memory = card.is_cpu()};
}

}  // namespace

int64_t reserved_device_bytes(const Card& card, int ranks) {
  return card.is_cpu() ? 0
                       : kGpuContextBytes + kGpuLibraryBytes + Communicators::of_replicas(ranks).bytes(card);
}

// The device is open, so its context is already taken from what was free. What is free now counts too, since
// earlier communicators leave NCCL's kernels loaded.
int64_t free_for_arenas(const Device& device, int64_t communicator_bytes) {
  return std::min(device.info().free_bytes - communicator_bytes - kGpuLibraryBytes,
                  device.free_bytes() - kGpuLibraryBytes / 2);
}

int64_t expected_process_bytes() {
  return resident_bytes() + kGrowthBytes;
}

RankLimits RankLimits::of_size(const Worker& worker, const Communicators& communicators) {
  const int64_t host_bytes = worker.group->host_bytes;
  return limits_of(
      worker,
      worker.card->memory_bytes - reserved_device_bytes(*worker.card, 1) - communicators.bytes(*worker.card),
      host_bytes - host_bytes / kSystemsPartOfHost, kReserveBytes);
}

RankLimits RankLimits::of_free(const Worker& worker, int64_t device_bytes, int64_t held_bytes) {
  return limits_of(worker, device_bytes, host_memory().free_bytes + held_bytes,
                   kReserveBytes + std::max<int64_t>(resident_bytes() - kProcessBytes, 0));
}

double Usage::fullness() const {
  double most = 0;
  for (int tier = 0; tier < kTierCount; ++tier)
    most = std::max(most, static_cast<double>(needed[tier]) /
                              static_cast<double>(std::max<int64_t>(limits.allowed[tier], 1)));
  return most;
}

std::string Usage::table(const Job& job) const {
  std::string lines;
  for (int tier = 0; tier < kTierCount; ++tier) {
    const int64_t allowed = limits.allowed[tier];
    if (allowed == INT64_MAX || needed[tier] == 0) continue;
    const std::string name(name_of(static_cast<Tier>(tier)));
    const std::string included =
        tier == kOnDisk && run_folder_bytes > 0
            ? fmt::format(" with {} of checkpoints and the model", format_bytes(run_folder_bytes))
            : "";
    const std::string source = allowed < limits.machine[tier]
                                   ? fmt::format("allowed ({})", job.locate("memory." + name))
                                   : "available";
    lines += fmt::format("  {:7} {} ({} bytes) needed{}, {} ({} bytes) {}{}\n", name + ":",
                         format_bytes(needed[tier]), needed[tier], included, format_bytes(allowed), allowed,
                         source, needed[tier] > allowed ? ": too little" : "");
  }
  return lines;
}

std::vector<Usage> MemoryLimits::usages(std::span<const TierBytes> footprints) const {
  std::map<int, TierBytes> of_node;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const RankLimits& limits = ranks[rank];
    const auto [device, host, disk] = footprints[rank];
    TierBytes& sums = of_node[limits.node];
    sums[kOnHost] += host + (limits.shares_host_memory ? device : 0) + limits.reserve_bytes;
    // Without a disk, what would go there is what the host is short of.
    sums[limits.machine[kOnDisk] > 0 ? kOnDisk : kOnHost] += disk;
  }
  if (running != nullptr) {
    TierBytes& sums = of_node.begin()->second;
    sums = running->host_group().combine(sums, [](TierBytes some, const TierBytes& others) {
      for (int tier = 0; tier < kTierCount; ++tier) some[tier] += others[tier];
      return some;
    });
  }
  std::vector<Usage> all;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    Usage& usage = all.emplace_back(Usage{running != nullptr ? running->rank() : static_cast<int>(rank),
                                          of_node[ranks[rank].node], ranks[rank]});
    usage.needed[kOnDevice] = footprints[rank][kOnDevice];
    if (ranks[rank].node == ranks.front().node && usage.needed[kOnDisk] > 0)
      usage.needed[kOnDisk] += usage.run_folder_bytes = run_folder_bytes;
  }
  return all;
}

std::vector<Usage> MemoryLimits::all_usages(std::span<const TierBytes> footprints) const {
  return running != nullptr ? running->share(usages(footprints).front()) : usages(footprints);
}

Usage MemoryLimits::fullest(std::span<const TierBytes> footprints) const {
  const auto fullness = [](const Usage& usage) { return std::pair(!usage.fits(), usage.fullness()); };
  const Usage own = std::ranges::max(usages(footprints), {}, fullness);
  if (running == nullptr) return own;
  return running->group().combine(own, [&](const Usage& lower, const Usage& higher) {
    return std::ranges::max(lower, higher, {}, fullness);
  });
}

// Only a node's sum counts on disk, so its first rank stands for all in what moves to the host.
Usage MemoryLimits::fullest_once_filled(std::span<const TierBytes> footprints,
                                        std::span<const TierBytes> pinned) const {
  std::vector<TierBytes> filled(footprints.begin(), footprints.end());
  const std::vector<Usage> before = usages(footprints);
  const auto left = [&](size_t rank, int tier) {
    return std::max<int64_t>(before[rank].limits.allowed[tier] - before[rank].needed[tier], 0);
  };
  std::map<int, int64_t> for_host;  // by node
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const int64_t movable =
        std::max<int64_t>(filled[rank][kOnDisk] - (pinned.empty() ? 0 : pinned[rank][kOnDisk]), 0);
    const int64_t to_device = ranks[rank].shares_host_memory ? 0 : std::min(movable, left(rank, kOnDevice));
    filled[rank][kOnDisk] -= to_device;
    for_host[ranks[rank].node] += movable - to_device;
  }
  if (running != nullptr) {
    const int64_t all = running->host_group().sum(for_host.begin()->second);
    for_host.begin()->second = running->host_group().rank() == 0 ? all : 0;
  }
  for (size_t rank = 0; rank < ranks.size(); ++rank)
    filled[rank][kOnDisk] -= std::min(std::exchange(for_host[ranks[rank].node], 0), left(rank, kOnHost));
  return fullest(filled);
}

offload::MemoryLimit MemoryLimits::share_of(int rank, std::span<const TierBytes> footprints) const {
  const RankLimits& own = ranks[rank];
  const auto in_host_memory = [&](size_t each) {
    return footprints[each][kOnHost] + (own.shares_host_memory ? footprints[each][kOnDevice] : 0);
  };
  int64_t taken = 0, sharers = 0;
  for (size_t other = 0; other < ranks.size(); ++other) {
    if (ranks[other].node != own.node) continue;
    taken += in_host_memory(other) + ranks[other].reserve_bytes;
    ++sharers;
  }
  if (running != nullptr) {
    taken = running->host_group().sum(taken);
    sharers = running->host_group().size();
  }
  return {own.allowed[kOnDevice], in_host_memory(rank) + (own.allowed[kOnHost] - taken) / sharers,
          own.shares_host_memory};
}

}  // namespace strata::planner
