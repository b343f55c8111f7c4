#include "tests/emulator/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "core/tensor.h"
#include "tests/emulator/fault.h"

namespace strata::emulator {
namespace {

constexpr int64_t kLargestPage = 65536;
constexpr int64_t kMisalignment = 256;

// An allocation is a mapping of two halves. The first is never accessible, and gives device memory its
// addresses; the second holds the data.
int64_t half_bytes(int64_t bytes) {
  return round_up(kMisalignment + bytes, kLargestPage);
}

}  // namespace

void* Memory::allocate(Space space, int64_t bytes, bool sparse) {
  if (bytes < 0 || (space == Space::device && !sparse && bytes > free_bytes())) return nullptr;
  const int64_t half = half_bytes(bytes);
  void* mapping = mmap(nullptr, 2 * half, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  std::byte* data = static_cast<std::byte*>(mapping) + half;
  if (mprotect(data, half, PROT_READ | PROT_WRITE) != 0) {
    munmap(mapping, 2 * half);
    return nullptr;
  }
  madvise(data, half, sparse ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
  if (space == Space::device) data += kMisalignment;
  if (!sparse) std::memset(data, kPoison, bytes);
  std::byte* address = space == Space::device ? data - half : data;
  allocations_[reinterpret_cast<uintptr_t>(address)] = {space, address, data, bytes};
  return address;
}

void Memory::register_host(void* address, int64_t bytes, Space space) {
  require(address != nullptr && bytes > 0, "the range is empty");
  const Access range = Access::writing(address, bytes);
  for (const auto& [start, other] : allocations_) {
    if (overlap(range, Access::writing(other.address, other.bytes))) {
      throw Fault(cudaErrorHostMemoryAlreadyRegistered, "{} are already known to the device",
                  describe(range));
    }
  }
  auto* data = static_cast<std::byte*>(address);
  allocations_[range.address] = {space, data, data, bytes};
}

const Allocation& Memory::starting_at(const void* address, Space space) const {
  const auto found = allocations_.find(reinterpret_cast<uintptr_t>(address));
  require(found != allocations_.end() && found->second.space == space,
          "no allocation of this kind starts at {}", address);
  return found->second;
}

void Memory::release(const Allocation& allocation) {
  const int64_t half = half_bytes(allocation.bytes);
  if (allocation.space == Space::device) munmap(allocation.address - kMisalignment, 2 * half);
  if (allocation.space == Space::pinned) munmap(allocation.address - half, 2 * half);
  allocations_.erase(reinterpret_cast<uintptr_t>(allocation.address));
}

const Allocation* Memory::find(uintptr_t address) const {
  auto found = allocations_.upper_bound(address);
  if (found == allocations_.begin()) return nullptr;
  --found;
  return static_cast<int64_t>(address - found->first) < found->second.bytes ? &found->second : nullptr;
}

std::byte* Memory::backing(const void* address) const {
  auto* bytes = static_cast<std::byte*>(const_cast<void*>(address));
  const Allocation* allocation = find(reinterpret_cast<uintptr_t>(address));
  return allocation == nullptr ? bytes : allocation->backing + (bytes - allocation->address);
}

const Allocation& Memory::holder(const Access& access) const {
  require(access.rows > 0 && access.row_bytes > 0 && access.stride_bytes > 0,
          "an operand has a negative size");
  const Allocation* allocation = find(access.address);
  if (allocation == nullptr) {
    throw Fault(cudaErrorInvalidValue, "{} are pageable or freed memory", describe(access));
  }
  const auto offset = static_cast<int64_t>(access.address - reinterpret_cast<uintptr_t>(allocation->address));
  if (const int64_t excess = offset + access.extent_bytes() - allocation->bytes; excess > 0) {
    if (allocation->space != Space::device &&
        find(access.address + access.extent_bytes() - excess) != nullptr)
      throw Fault(cudaErrorInvalidValue, "{} span two registrations of host memory", describe(access));
    throw Fault(cudaErrorIllegalAddress, "{} end {} bytes past their allocation", describe(access), excess);
  }
  return *allocation;
}

int64_t Memory::bytes_in(Space space) const {
  int64_t bytes = 0;
  for (const auto& [start, allocation] : allocations_)
    bytes += allocation.space == space ? allocation.bytes : 0;
  return bytes;
}

bool Memory::hold(int64_t bytes) {
  if (bytes > free_bytes()) return false;
  held_bytes_ += bytes;
  return true;
}

int64_t Memory::free_bytes() const {
  return std::max<int64_t>(kDeviceBytes - held_bytes_ - bytes_in(Space::device), 0);
}

}  // namespace strata::emulator
