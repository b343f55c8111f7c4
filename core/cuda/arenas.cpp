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

void pin(std::span<std::byte> pages, const NotPinned& not_pinned) {
  // Only advice: a child process must not share pages that are in flight.
  madvise(pages.data(), pages.size(), MADV_DONTFORK);
  const cudaError_t status = cudaHostRegister(pages.data(), pages.size(), cudaHostRegisterPortable);
  if (status == cudaSuccess) return;
  forget_last_error();
  not_pinned(std::ssize(pages), cudaGetErrorString(status));
}

void unpin(void* start) {
  if (cudaHostUnregister(start) != cudaSuccess) forget_last_error();  // as when pinning failed
}

}  // namespace

std::unique_ptr<Arena> allocate_device_arena(int64_t bytes) {
  void* allocation = nullptr;
  const cudaError_t status = cudaMalloc(&allocation, bytes + kArenaAlignment - kMallocAlignment);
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
  const size_t padding = -reinterpret_cast<uintptr_t>(allocation) % kArenaAlignment;
  return std::make_unique<Arena>(std::span(static_cast<std::byte*>(allocation) + padding, bytes),
                                 [=] { cudaFree(allocation); });
}

std::unique_ptr<Arena> allocate_pinned_arena(int64_t bytes, const NotPinned& not_pinned) {
  const size_t size = round_up(std::max<int64_t>(bytes, 1), kArenaAlignment);
  void* const start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) {
    throw Error("{} of host memory cannot be allocated: {}.", format_bytes(bytes), std::strerror(errno));
  }
  madvise(start, size, MADV_HUGEPAGE);  // only advice; huge pages pin faster
  const std::span pages(static_cast<std::byte*>(start), size);
  auto arena = std::make_unique<Arena>(pages.first(bytes), [=] {
    unpin(start);
    munmap(start, size);
  });
  pin(pages, not_pinned);
  return arena;
}

std::unique_ptr<Arena> pin_pages(std::span<std::byte> pages, const NotPinned& not_pinned) {
  pin(pages, not_pinned);
  return std::make_unique<Arena>(pages, [=] { unpin(pages.data()); });
}

}  // namespace strata::cuda
