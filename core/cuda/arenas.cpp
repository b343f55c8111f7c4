#include "core/cuda/arenas.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "core/cuda/check.h"
#include "core/text.h"

namespace strata::cuda {
namespace {

constexpr int64_t kArenaAlignment = 4096;
constexpr int64_t kMallocAlignment = 256;  // all that cudaMalloc promises

class DeviceArena final : public Arena {
 public:
  explicit DeviceArena(int64_t bytes) {
    const cudaError_t status = cudaMalloc(&allocation_, bytes + kArenaAlignment - kMallocAlignment);
    if (status == cudaErrorMemoryAllocation) {
      forget_last_error();
      size_t free = 0, total = 0;
      check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
      throw Error(
          "The GPU has no room for {}: {} of its {} are free. End other programs that use it, or make the "
          "job smaller.",
          format_bytes(bytes), format_bytes(free), format_bytes(total));
    }
    check(status, "cudaMalloc");
    const size_t padding = -reinterpret_cast<uintptr_t>(allocation_) % kArenaAlignment;
    bytes_ = {static_cast<std::byte*>(allocation_) + padding, static_cast<size_t>(bytes)};
  }
  DeviceArena(const DeviceArena&) = delete;
  DeviceArena& operator=(const DeviceArena&) = delete;
  ~DeviceArena() override { cudaFree(allocation_); }

  std::span<std::byte> bytes() const override { return bytes_; }

 private:
  void* allocation_ = nullptr;
  std::span<std::byte> bytes_;
};

class PinnedArena final : public Arena {
 public:
  explicit PinnedArena(int64_t bytes)
      : size_(bytes), mapped_(round_up(std::max<int64_t>(bytes, 1), kArenaAlignment)) {
    pages_ = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages_ == MAP_FAILED) {
      throw Error("{} of host memory cannot be allocated: {}.", format_bytes(bytes), std::strerror(errno));
    }
    // Both are only advice. Huge pages pin faster, and a child process must not share pages that are in
    // flight.
    madvise(pages_, mapped_, MADV_HUGEPAGE);
    madvise(pages_, mapped_, MADV_DONTFORK);
    const cudaError_t status = cudaHostRegister(pages_, mapped_, cudaHostRegisterPortable);
    if (status != cudaSuccess) {
      forget_last_error();
      munmap(pages_, mapped_);
      throw Error(
          "{} of host memory cannot be pinned for the GPU: {}. Free some memory, raise the container's "
          "memory limit or `ulimit -l`, or keep less on the host.",
          format_bytes(bytes), cudaGetErrorString(status));
    }
  }
  PinnedArena(const PinnedArena&) = delete;
  PinnedArena& operator=(const PinnedArena&) = delete;
  ~PinnedArena() override {
    cudaHostUnregister(pages_);
    munmap(pages_, mapped_);
  }

  std::span<std::byte> bytes() const override { return {static_cast<std::byte*>(pages_), size_}; }

 private:
  size_t size_;
  size_t mapped_;
  void* pages_ = nullptr;
};

}  // namespace

std::unique_ptr<Arena> allocate_device_arena(int64_t bytes) {
  return std::make_unique<DeviceArena>(bytes);
}

std::unique_ptr<Arena> allocate_pinned_arena(int64_t bytes) {
  return std::make_unique<PinnedArena>(bytes);
}

}  // namespace strata::cuda
