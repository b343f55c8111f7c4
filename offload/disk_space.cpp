#include "offload/disk_space.h"

#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <limits>
#include <map>

#include "core/file.h"

namespace strata::offload {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kReserveBytes = int64_t{16} << 20;  // for the file system's own records

// Past `ulimit -f` the kernel ends the process.
int64_t largest_file_bytes() {
  constexpr rlim_t kNone = std::numeric_limits<int64_t>::max();
  rlimit limit = {.rlim_cur = kNone};
  ::getrlimit(RLIMIT_FSIZE, &limit);
  return static_cast<int64_t>(std::min(limit.rlim_cur, kNone));
}

}  // namespace

uint64_t file_system_of(const fs::path& folder) {
  struct stat status = {};
  return ::stat(existing_part(folder).c_str(), &status) == 0 ? status.st_dev : 0;
}

int64_t share_bytes(int64_t bytes, int64_t files) {
  const int64_t round_bytes = files * kStripeBytes;
  return bytes / round_bytes * kStripeBytes + std::min(kStripeBytes, whole_blocks(bytes % round_bytes));
}

int64_t room_in(const std::vector<fs::path>& folders, SystemCalls* calls) {
  struct Disk {
    int64_t free_bytes = 0;
    int64_t files = 0;
  };
  std::map<dev_t, Disk> disks;
  for (const fs::path& folder : folders) {
    const fs::path path = existing_part(folder);
    struct stat status = {};
    if (::stat(path.c_str(), &status) != 0) return 0;
    Disk& disk = disks[status.st_dev];
    disk.free_bytes = std::max<int64_t>(0, SystemCalls::or_real(calls).free_bytes(path) - kReserveBytes);
    ++disk.files;
  }
  int64_t share = largest_file_bytes();
  for (const auto& [device, disk] : disks) share = std::min(share, disk.free_bytes / disk.files);
  return share / kStripeBytes * kStripeBytes * std::ssize(folders);
}

}  // namespace strata::offload
