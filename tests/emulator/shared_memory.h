#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "tests/emulator/memory.h"

namespace strata::emulator {

// Gives each block NaN for shared memory.
class SharedMemory {
 public:
  // `memory` may hold variables of the host too, so `end_launch` puts its contents back.
  void begin_launch(std::span<std::byte> memory) {
    memory_ = memory;
    saved_.assign(memory.begin(), memory.end());
    touched_begin_ = 0;
    touched_end_ = memory.size();
  }

  void end_launch() { std::copy(saved_.begin(), saved_.end(), memory_.begin()); }

  void begin_block() {
    if (touched_begin_ < touched_end_) {
      std::fill(memory_.data() + touched_begin_, memory_.data() + touched_end_, std::byte{kPoison});
    }
    touched_begin_ = memory_.size();
    touched_end_ = 0;
  }

  // False if this is not shared memory.
  bool touch(uintptr_t address, uint64_t bytes) {
    const uint64_t offset = address - reinterpret_cast<uintptr_t>(memory_.data());
    if (offset >= memory_.size() || bytes > memory_.size() - offset) return false;
    touched_begin_ = std::min(touched_begin_, offset);
    touched_end_ = std::max(touched_end_, offset + bytes);
    return true;
  }

 private:
  std::span<std::byte> memory_;
  std::vector<std::byte> saved_;
  uint64_t touched_begin_ = 0;
  uint64_t touched_end_ = 0;
};

}  // namespace strata::emulator
