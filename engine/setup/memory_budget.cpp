#include "engine/setup/memory_budget.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "core/cpu/cpu_device.h"
#include "core/text.h"

namespace strata {
namespace {

// Outside the arenas: code, the tokenizer and thread stacks on the host; libraries' kernels on a GPU.
constexpr int64_t kProcessBytes = int64_t{96} << 20;
constexpr int64_t kGpuLibraryBytes = int64_t{1} << 30;
// For NCCL's communicators, which are made later and connect as they are used. An estimate, not a
// measurement.
constexpr int64_t kNcclBytes = int64_t{2} << 30;

}  // namespace

MemoryBudget MemoryBudget::of_totals(const Job& job, const DeviceInfo& device, Ranks& ranks) {
  return {job, ranks, device.shares_host_memory, device.total_bytes / 8 * 7,
          host_memory().total_bytes / 4 * 3};
}

MemoryBudget MemoryBudget::of_free(const Job& job, const DeviceInfo& device, Ranks& ranks) {
  return {job, ranks, device.shares_host_memory,
          std::max<int64_t>(device.free_bytes - kGpuLibraryBytes - (ranks.size() > 1 ? kNcclBytes : 0), 0),
          host_memory().free_bytes};
}

MemoryBudget::MemoryBudget(const Job& job, Ranks& ranks, bool shared, int64_t device_bytes,
                           int64_t host_bytes)
    : job_(job), ranks_(ranks), shared_(shared) {
  const auto least = [](int64_t machine, const Auto<int64_t>& allowed) {
    return allowed && *allowed < machine ? Limit{*allowed, 1} : Limit{machine, 0};
  };
  device_ = least(shared ? INT64_MAX : device_bytes, job.memory.device);
  host_ = least(host_bytes, job.memory.host);
}

std::string MemoryBudget::shortfall(const TierBytes& own_arenas) const {
  struct Demand {
    int64_t device_bytes, host_bytes;
    Limit device, host;
  };
  const auto [device_bytes, host_bytes] = own_arenas;
  const std::vector<Demand> demands = ranks_.share(
      Demand{device_bytes, host_bytes + (shared_ ? device_bytes : 0) + kProcessBytes, device_, host_});
  std::map<int, int64_t> host_needs;
  for (int rank = 0; rank < ranks_.size(); ++rank)
    host_needs[ranks_.host_of(rank)] += demands[rank].host_bytes;

  const auto line = [&](std::string_view tier, int64_t needed, const Limit& limit) -> std::string {
    if (needed <= limit.bytes) return "";
    return fmt::format("  {}: {} ({} bytes) needed, {} ({} bytes) {}\n", tier, format_bytes(needed), needed,
                       format_bytes(limit.bytes), limit.bytes,
                       limit.is_the_jobs != 0
                           ? fmt::format("allowed ({})", job_.locate(fmt::format("memory.{}", tier)))
                           : "free");
  };
  for (int rank = 0; rank < ranks_.size(); ++rank) {
    const Demand& demand = demands[rank];
    const std::string lines = line("device", demand.device_bytes, demand.device) +
                              line("host", host_needs[ranks_.host_of(rank)], demand.host);
    if (!lines.empty())
      return (ranks_.size() > 1 ? fmt::format("For {}, with all ranks of that host:\n", ranks_.describe(rank))
                                : "") +
             lines;
  }
  return "";
}

}  // namespace strata
