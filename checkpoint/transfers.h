#pragma once

// Bulk reads and writes: past the page cache and several at a time where the file and the alignment allow.

#include <cstdlib>
#include <functional>
#include <memory>
#include <span>

#include "core/io/file_system.h"
#include "core/io/io_queue.h"

namespace strata::checkpoint {

// Of each buffer that a writer or a reader holds.
inline constexpr int64_t kBufferBytes = int64_t{8} << 20;

// Aligned for direct I/O, and allocated when it is first used.
class IoBuffer {
 public:
  std::span<std::byte> bytes();

 private:
  struct Free {
    void operator()(std::byte* memory) const { std::free(memory); }
  };
  std::unique_ptr<std::byte, Free> memory_;
};

struct Transfer {
  OpenFile* file = nullptr;
  int64_t offset = 0;
  std::span<std::byte> memory;
};

// For one thread at a time.
class Transfers {
 public:
  explicit Transfers(IoEngine engine) : engine_(engine) {}

  // `meanwhile` gets the index of each transfer at least once, for work to overlap with the disk's.
  void run(IoDirection direction, std::span<const Transfer> transfers,
           const std::function<void(size_t)>& meanwhile = {});

  // One stretch of a file, cut so that several parts are in flight.
  void run(IoDirection direction, const Transfer& whole);

 private:
  IoEngine engine_;
  std::unique_ptr<IoQueue> queue_;  // made when it is first used
};

}  // namespace strata::checkpoint
