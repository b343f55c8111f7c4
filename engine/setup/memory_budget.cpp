#include "engine/setup/memory_budget.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/cpu/cpu_device.h"
#include "core/text.h"

namespace strata {
namespace {

// Outside the arenas: code, the tokenizer and thread stacks on the host; libraries' kernels on a GPU.
constexpr int64_t kProcessBytes = int64_t{96} << 20;
constexpr int64_t kGpuLibraryBytes = int64_t{1} << 30;

int64_t device_arena(const TierBytes& arenas) {
  return arenas[static_cast<int>(Tier::device)];
}

}  // namespace

MemoryBudget MemoryBudget::of_totals(const Job& job, const DeviceInfo& device) {
  return {job, device.shares_host_memory, device.total_bytes / 8 * 7, host_memory().total_bytes / 4 * 3};
}

MemoryBudget MemoryBudget::of_free(const Job& job, const DeviceInfo& device) {
  return {job, device.shares_host_memory, std::max<int64_t>(device.free_bytes - kGpuLibraryBytes, 0),
          host_memory().free_bytes};
}

MemoryBudget::MemoryBudget(const Job& job, bool shared, int64_t device_bytes, int64_t host_bytes)
    : shared_(shared) {
  const auto least = [&](int64_t machine, const Auto<int64_t>& allowed, std::string_view key) {
    if (allowed && *allowed < machine) return Limit{*allowed, fmt::format("allowed ({})", job.locate(key))};
    return Limit{machine, "free"};
  };
  device_ = least(shared ? INT64_MAX : device_bytes, job.memory.device, "memory.device");
  host_ = least(host_bytes, job.memory.host, "memory.host");
}

int64_t MemoryBudget::host_need(const TierBytes& arenas) const {
  return arenas[static_cast<int>(Tier::host)] + (shared_ ? device_arena(arenas) : 0) + kProcessBytes;
}

bool MemoryBudget::holds(const TierBytes& arenas) const {
  return device_arena(arenas) <= device_.bytes && host_need(arenas) <= host_.bytes;
}

std::string MemoryBudget::describe_shortfall(const TierBytes& arenas) const {
  const auto line = [](std::string_view tier, int64_t needed, const Limit& limit) -> std::string {
    if (needed <= limit.bytes) return "";
    return fmt::format("  {}: {} ({} bytes) needed, {} ({} bytes) {}\n", tier, format_bytes(needed), needed,
                       format_bytes(limit.bytes), limit.bytes, limit.source);
  };
  return line("device", device_arena(arenas), device_) + line("host", host_need(arenas), host_);
}

}  // namespace strata
