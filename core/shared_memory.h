#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace strata {

// Memory that several processes of one host map. It has no name and does not count against /dev/shm, and the
// system frees it when the last of them ends, however that happens. Failures are Errors.
class SharedMemory {
 public:
  // What another process of the same user needs, to find it while its maker lives. Plain bytes.
  struct Address {
    int64_t process = 0;
    int64_t descriptor = 0;
    uint64_t inode = 0;
    int64_t bytes = 0;
  };

  // Filled with zeros. It has no pages until `claim` takes them.
  static std::unique_ptr<SharedMemory> create(int64_t bytes);
  static std::unique_ptr<SharedMemory> attach(const Address& address);

  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory();

  // Takes every `parts`-th stripe, from number `part` on. Pages come from the NUMA node of the thread that
  // takes them, so processes that each take a part spread the memory over their nodes.
  void claim(int part, int parts);

  Address address() const;
  std::span<std::byte> bytes() const { return bytes_; }  // page-aligned

 private:
  SharedMemory() = default;
  void map(int64_t bytes);

  int descriptor_ = -1;
  std::span<std::byte> bytes_;
};

}  // namespace strata
