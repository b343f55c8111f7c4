#pragma once

#include <cstddef>
#include <cstdint>
#include <map>

#include "tests/emulator/access.h"

namespace strata::emulator {

// As f32, bf16 or f64 these bytes are NaN, and as an index -1.
constexpr int kPoison = 0xff;

enum class Space : uint8_t {
  device,
  pinned,
  registered,
  refused,  // pageable, and yet open to copies, because the program tried to pin it
};

struct Allocation {
  Space space = Space::device;
  std::byte* address = nullptr;  // as the program knows it
  std::byte* backing = nullptr;  // where the data lies
  int64_t bytes = 0;
};

// The memory that the device can reach.
class Memory {
 public:
  static constexpr int64_t kDeviceBytes = int64_t{16} << 30;

  // Driver 580 keeps 16 bytes for each page of a registration in one table, which Linux holds below 2 GiB.
  static constexpr int64_t kLargestRegistration = (int64_t{512} << 30) - 4096;

  // Null when there is no room. Device memory is aligned to 256 bytes and no better, as CUDA promises.
  void* allocate(Space space, int64_t bytes, bool sparse);
  void register_host(void* address, int64_t bytes, Space space);

  // The allocation of `space` that starts exactly at `address`, or a Fault.
  const Allocation& starting_at(const void* address, Space space) const;
  void release(const Allocation& allocation);

  // Null for pageable memory.
  const Allocation* find(uintptr_t address) const;
  std::byte* backing(const void* address) const;

  // A Fault unless all of `access` lies in one allocation.
  const Allocation& holder(const Access& access) const;

  int64_t bytes_in(Space space) const;
  int64_t free_bytes() const;
  bool hold(int64_t bytes);  // see hold_device_memory

 private:
  std::map<uintptr_t, Allocation> allocations_;
  int64_t held_bytes_ = 0;
};

}  // namespace strata::emulator
