#include "core/cuda/arenas.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>
#include <vector>

#include "core/cuda/check.h"
#include "core/parallel_for.h"
#include "core/text.h"

namespace strata::cuda {
namespace {

constexpr int64_t kArenaAlignment = 4096;
constexpr int64_t kMallocAlignment = 256;  // all that cudaMalloc promises
constexpr int64_t kPieceBytes = int64_t{1} << 30;

std::vector<std::span<std::byte>> pieces_of(std::span<std::byte> pages) {
  std::vector<std::span<std::byte>> pieces;
  while (!pages.empty()) {
    pieces.push_back(pages.first(std::min(std::ssize(pages), bytes_to_piece_border(pages.data()))));
    pages = pages.subspan(pieces.back().size());
  }
  return pieces;
}

// A piece that is refused does not keep the others from being pinned.
void pin(std::span<std::byte> pages, const NotPinned& not_pinned) {
  // Only advice: a child process must not share pages that are in flight.
  madvise(pages.data(), pages.size(), MADV_DONTFORK);
  cudaError_t refusal = cudaSuccess;
  for (const std::span<std::byte> piece : pieces_of(pages)) {
    const cudaError_t status = cudaHostRegister(piece.data(), piece.size(), cudaHostRegisterPortable);
    if (status != cudaSuccess) refusal = status;
  }
  if (refusal == cudaSuccess) return;
  forget_last_error();
  not_pinned(std::ssize(pages), cudaGetErrorString(refusal));
}

// Pinning would fault new pages in by itself, but on one thread.
void fault_in(std::span<std::byte> pages) {
  constexpr int kThreads = 16;
  const std::vector<std::span<std::byte>> pieces = pieces_of(pages);
  parallel_for(std::ssize(pieces), kThreads, [&](int64_t index) {
    for (size_t at = 0; at < pieces[index].size(); at += kArenaAlignment) pieces[index][at] = std::byte{0};
  });
}

void unpin(std::span<std::byte> pages) {
  for (const std::span<std::byte> piece : pieces_of(pages)) {
    if (cudaHostUnregister(piece.data()) != cudaSuccess) forget_last_error();  // as when pinning failed
  }
}

}  // namespace

int64_t bytes_to_piece_border(const std::byte* address) {
  return kPieceBytes - static_cast<int64_t>(reinterpret_cast<uintptr_t>(address) % kPieceBytes);
}

std::unique_ptr<Arena> allocate_device_arena(int64_t bytes) {
  size_t free = 0, total = 0;
  check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  // What cannot fit is not even asked for, since other programs may share the card and its driver.
  void* allocation = nullptr;
  const cudaError_t status = std::cmp_greater(bytes, free)
                                 ? cudaErrorMemoryAllocation
                                 : cudaMalloc(&allocation, bytes + kArenaAlignment - kMallocAlignment);
  if (status == cudaErrorMemoryAllocation) {
    forget_last_error();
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
    unpin(pages);
    munmap(start, size);
  });
  fault_in(pages);
  pin(pages, not_pinned);
  return arena;
}

std::unique_ptr<Arena> pin_pages(std::span<std::byte> pages, const NotPinned& not_pinned) {
  auto arena = std::make_unique<Arena>(pages, [=] { unpin(pages); });
  pin(pages, not_pinned);
  return arena;
}

}  // namespace strata::cuda
