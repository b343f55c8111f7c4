#include "engine/setup/memory_budget.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "core/cpu/cpu_device.h"
#include "core/tensor.h"
#include "core/text.h"

namespace strata {
namespace {

// Outside the arenas: code, the tokenizer and thread stacks on the host; libraries' kernels on a GPU.
constexpr int64_t kProcessBytes = int64_t{96} << 20;
constexpr int64_t kGrowthBytes = int64_t{6} << 20, kDoubtBytes = int64_t{58} << 20;
constexpr int64_t kGpuLibraryBytes = int64_t{1} << 30;
// For NCCL's communicators, which are made later and connect as they are used. An estimate, not a
// measurement.
constexpr int64_t kNcclBytes = int64_t{2} << 30;

}  // namespace

MemoryBudget MemoryBudget::of_totals(const Job& job, const DeviceInfo& device, Ranks& ranks) {
  return {job,
          ranks,
          device.shares_host_memory,
          device.total_bytes / 8 * 7,
          host_memory().total_bytes / 4 * 3,
          kProcessBytes};
}

MemoryBudget MemoryBudget::of_free(const Job& job, const DeviceInfo& device, Ranks& ranks,
                                   int64_t held_bytes) {
  return {job,
          ranks,
          device.shares_host_memory,
          std::max<int64_t>(device.free_bytes - kGpuLibraryBytes - (ranks.size() > 1 ? kNcclBytes : 0), 0),
          host_memory().free_bytes + held_bytes,
          std::max(kProcessBytes, expected_process_bytes() + kDoubtBytes)};
}

MemoryBudget::MemoryBudget(const Job& job, Ranks& ranks, bool shared, int64_t device_bytes,
                           int64_t host_bytes, int64_t process_bytes)
    : job_(job), ranks_(ranks), shared_(shared), process_bytes_(process_bytes) {
  const auto least = [](int64_t machine, const Auto<int64_t>& allowed) {
    return Limit{std::min(machine, allowed.value_or(machine)), machine};
  };
  device_ = least(shared ? INT64_MAX : device_bytes, job.memory.device);
  host_ = least(host_bytes, job.memory.host);
}

std::vector<MemoryBudget::Demand> MemoryBudget::demands(const TierBytes& own_arenas) const {
  const auto [device_bytes, host_bytes, nvme_bytes] = own_arenas;
  std::vector<Demand> all = ranks_.share(
      Demand{{device_bytes, host_bytes + (shared_ ? device_bytes : 0) + process_bytes_ + checkpoint_bytes_,
              nvme_bytes},
             {device_, host_, nvme_}});
  for (const Tier tier : {Tier::host, Tier::nvme}) {
    std::map<int, int64_t> sums;
    for (int rank = 0; rank < ranks_.size(); ++rank)
      sums[ranks_.host_of(rank)] += all[rank].bytes[static_cast<int>(tier)];
    for (int rank = 0; rank < ranks_.size(); ++rank)
      all[rank].bytes[static_cast<int>(tier)] = sums[ranks_.host_of(rank)];
  }
  return all;
}

std::string MemoryBudget::shortfall(const TierBytes& own_arenas) const {
  const std::vector<Demand> all = demands(own_arenas);
  for (int rank = 0; rank < ranks_.size(); ++rank) {
    std::string lines;
    bool fits = true;
    for (int tier = 0; tier < kTierCount; ++tier) {
      const int64_t needed = all[rank].bytes[tier];
      const Limit& limit = all[rank].limits[tier];
      fits = fits && needed <= limit.bytes;
      if (limit.bytes == INT64_MAX || needed == 0) continue;
      const std::string_view name = name_of(static_cast<Tier>(tier));
      lines += fmt::format("  {:7} {} ({} bytes) needed, {} ({} bytes) {}{}\n", fmt::format("{}:", name),
                           format_bytes(needed), needed, format_bytes(limit.bytes), limit.bytes,
                           limit.bytes < limit.machine_bytes
                               ? fmt::format("allowed ({})", job_.locate(fmt::format("memory.{}", name)))
                               : "free",
                           needed > limit.bytes ? ": too little" : "");
    }
    if (fits) continue;
    return (ranks_.size() > 1 ? fmt::format("For {}, with all ranks of that host:\n", ranks_.describe(rank))
                              : "") +
           lines;
  }
  return "";
}

int64_t MemoryBudget::excess(const TierBytes& own_arenas) const {
  int64_t bytes = 0;
  for (const Demand& demand : demands(own_arenas)) {
    for (int tier = 0; tier < kTierCount; ++tier)
      bytes += std::max<int64_t>(demand.bytes[tier] - demand.limits[tier].bytes, 0);
  }
  return bytes;
}

std::string MemoryBudget::enough_for(const TierBytes& own_arenas) const {
  TierBytes most = {};
  for (const Demand& demand : demands(own_arenas)) {
    for (int tier = 0; tier < kTierCount; ++tier) {
      if (demand.bytes[tier] <= demand.limits[tier].bytes) continue;
      if (demand.bytes[tier] > demand.limits[tier].machine_bytes) return "";
      most[tier] = std::max(most[tier], demand.bytes[tier]);
    }
  }
  std::string keys;
  for (const Tier tier : {Tier::device, Tier::host}) {
    const int64_t bytes = most[static_cast<int>(tier)];
    const int64_t margin = tier == Tier::host ? bytes / 64 : 0;  // a process is not the same size twice
    if (bytes > 0)
      keys += fmt::format("{}memory.{}={}MiB", keys.empty() ? "" : " ", name_of(tier),
                          divide_up(bytes + margin, kMiB));
  }
  return keys;
}

Room MemoryBudget::room_beyond(const TierBytes& own_arenas) const {
  const int64_t left = host_.bytes - demands(own_arenas)[ranks_.rank()].bytes[static_cast<int>(Tier::host)];
  int sharers = 0;
  for (int rank = 0; rank < ranks_.size(); ++rank)
    sharers += ranks_.host_of(rank) == ranks_.host_of(ranks_.rank()) ? 1 : 0;
  const auto [device_bytes, host_bytes, nvme_bytes] = own_arenas;
  return {device_.bytes, host_bytes + (shared_ ? device_bytes : 0) + left / sharers, shared_};
}

int64_t expected_process_bytes() {
  return resident_bytes() + kGrowthBytes;
}

}  // namespace strata
