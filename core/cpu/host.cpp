#include "core/cpu/host.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <sstream>
#include <thread>

namespace strata {
namespace cpu {
namespace {

namespace fs = std::filesystem;

// The number at `index` in the file. There is none if the file is absent or says "max".
std::optional<int64_t> read_number(const fs::path& path, int index = 0) {
  std::ifstream file(path);
  int64_t value = 0;
  for (int i = 0; i <= index; ++i) file >> value;
  return file ? std::optional(value) : std::nullopt;
}

// The number on the line that starts with `key`.
std::optional<int64_t> read_field(const fs::path& path, std::string_view key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    std::string word;
    int64_t value = 0;
    if (words >> word >> value && word == key) return value;
  }
  return std::nullopt;
}

// The folders of the process's control group and of all its ancestors, in version 2 and in version 1 of
// `controller`. A container shows only some of them.
std::vector<fs::path> control_groups(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string id, controllers, group;
       std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, group);) {
    fs::path folder = root / "sys/fs/cgroup";
    if (!controllers.empty()) {
      if (("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
      folder /= controller;
    }
    folders.push_back(folder);
    for (const fs::path& part : fs::path(group).relative_path()) folders.push_back(folder /= part);
  }
  return folders;
}

struct MemoryFiles {
  const char* limit;
  const char* usage;
  const char* active_cache;
  const char* inactive_cache;
};

// Above memory.high nothing is killed, but the kernel stalls the process and swaps it out.
constexpr std::array<MemoryFiles, 3> kMemoryFiles = {
    {{"memory.max", "memory.current", "active_file", "inactive_file"},
     {"memory.high", "memory.current", "active_file", "inactive_file"},
     {"memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file", "total_inactive_file"}}};

int cores_in_affinity_mask() {
  std::array<cpu_set_t, 16> mask{};  // one cpu_set_t holds only 1024 cores
  if (sched_getaffinity(0, sizeof mask, mask.data()) == 0) return CPU_COUNT_S(sizeof mask, mask.data());
  return static_cast<int>(std::max(1U, std::thread::hardware_concurrency()));
}

}  // namespace

std::optional<int> core_quota(const fs::path& root) {
  std::optional<int> tightest;
  const auto apply = [&](std::optional<int64_t> quota, std::optional<int64_t> period) {
    if (quota.value_or(0) <= 0 || period.value_or(0) <= 0) return;
    const int cores = static_cast<int>(divide_up(*quota, *period));
    tightest = std::min(cores, tightest.value_or(cores));
  };
  for (const fs::path& folder : control_groups(root, "cpu")) {
    apply(read_number(folder / "cpu.max"), read_number(folder / "cpu.max", 1));
    apply(read_number(folder / "cpu.cfs_quota_us"), read_number(folder / "cpu.cfs_period_us"));
  }
  return tightest;
}

HostMemory memory_within_limits(const fs::path& root) {
  const int64_t page_kib = sysconf(_SC_PAGESIZE) / 1024;
  const fs::path meminfo = root / "proc/meminfo";
  HostMemory memory = {
      .total_bytes = 1024 * read_field(meminfo, "MemTotal:").value_or(sysconf(_SC_PHYS_PAGES) * page_kib),
      .free_bytes =
          1024 * read_field(meminfo, "MemAvailable:").value_or(sysconf(_SC_AVPHYS_PAGES) * page_kib)};
  for (const fs::path& folder : control_groups(root, "memory")) {
    for (const MemoryFiles& files : kMemoryFiles) {
      const std::optional<int64_t> limit = read_number(folder / files.limit);
      if (!limit) continue;
      // Cached files count as used, but are given up on demand.
      const int64_t used = read_number(folder / files.usage).value_or(0) -
                           read_field(folder / "memory.stat", files.active_cache).value_or(0) -
                           read_field(folder / "memory.stat", files.inactive_cache).value_or(0);
      memory.total_bytes = std::min(memory.total_bytes, *limit);
      memory.free_bytes = std::min(memory.free_bytes, *limit - std::clamp<int64_t>(used, 0, *limit));
    }
  }
  return memory;
}

}  // namespace cpu

int usable_cores() {
  const int cores = cpu::cores_in_affinity_mask();
  return std::min(cores, cpu::core_quota("/").value_or(cores));
}

int64_t resident_bytes() {
  return 1024 * cpu::read_field("/proc/self/status", "VmRSS:").value_or(0);
}

HostMemory host_memory() {
  return cpu::memory_within_limits("/");
}

}  // namespace strata
