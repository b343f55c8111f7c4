#include "core/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "core/error.h"
#include "core/text.h"

namespace strata {
namespace {

constexpr int64_t kStripeBytes = 2 << 20;  // a huge page

[[noreturn]] void fail_to_allocate(int64_t bytes, int cause) {
  throw Error("Cannot allocate {} of shared memory: {}.", format_bytes(bytes), std::strerror(cause));
}

}  // namespace

std::unique_ptr<SharedMemory> SharedMemory::create(int64_t bytes) {
  STRATA_CHECK(bytes > 0);
  // The system counts it as a file, and would end the process with a signal.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < static_cast<rlim_t>(bytes)) {
    throw Error("Cannot allocate {} of shared memory: `ulimit -f` allows {}. Raise that limit.",
                format_bytes(bytes), format_bytes(static_cast<int64_t>(limit.rlim_cur)));
  }
  std::unique_ptr<SharedMemory> memory(new SharedMemory);
  memory->descriptor_ = memfd_create("strata", MFD_CLOEXEC);
  if (memory->descriptor_ < 0 || ftruncate(memory->descriptor_, bytes) != 0) fail_to_allocate(bytes, errno);
  memory->map(bytes);
  return memory;
}

std::unique_ptr<SharedMemory> SharedMemory::attach(const Address& address) {
  const std::string path = fmt::format("/proc/{}/fd/{}", address.process, address.descriptor);
  const auto unreachable = [&](std::string_view cause) {
    return Error(
        "Cannot reach the shared memory at {}: {}. The processes must belong to one user, in one container.",
        path, cause);
  };
  // In another namespace the same number is another process, whose files must not even be opened.
  struct stat status = {};
  if (stat(path.c_str(), &status) != 0) throw unreachable(std::strerror(errno));
  if (status.st_ino != address.inode || status.st_size != address.bytes || status.st_nlink != 0)
    throw unreachable("it is something else");

  std::unique_ptr<SharedMemory> memory(new SharedMemory);
  memory->descriptor_ = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (memory->descriptor_ < 0) throw unreachable(std::strerror(errno));
  memory->map(address.bytes);
  return memory;
}

SharedMemory::~SharedMemory() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
  if (descriptor_ >= 0) close(descriptor_);
}

void SharedMemory::claim(int part, int parts) {
  const int64_t bytes = std::ssize(bytes_);
  for (int64_t first = part * kStripeBytes; first < bytes; first += parts * kStripeBytes) {
    int cause = EINTR;
    while (cause == EINTR) cause = posix_fallocate(descriptor_, first, std::min(kStripeBytes, bytes - first));
    if (cause != 0) fail_to_allocate(bytes, cause);
  }
}

SharedMemory::Address SharedMemory::address() const {
  struct stat status = {};
  STRATA_CHECK(fstat(descriptor_, &status) == 0);
  return {getpid(), descriptor_, status.st_ino, status.st_size};
}

void SharedMemory::map(int64_t bytes) {
  void* const start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0);
  if (start == MAP_FAILED)
    throw Error("Cannot map {} of shared memory: {}.", format_bytes(bytes), std::strerror(errno));
  bytes_ = {static_cast<std::byte*>(start), static_cast<size_t>(bytes)};
  madvise(start, bytes, MADV_HUGEPAGE);  // only a hint
}

}  // namespace strata
