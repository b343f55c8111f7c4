#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace strata::emulator {

// Gives each block NaN for shared memory, and finds two of its threads that touch the same bytes, one of them
// writing, with no barrier between them. Shuffles order nothing.
class SharedMemory {
 public:
  static constexpr int kNoRace = -1;

  // `memory` may hold variables of the host too, so `end_launch` puts its contents back.
  void begin_launch(std::span<std::byte> memory);
  void end_launch();
  void begin_block();

  void pass_block_barrier() { block_barrier_ = ++now_; }
  void pass_warp_barrier(int warp) { warp_barriers_[warp] = ++now_; }

  bool contains(uintptr_t address) const { return address - start() < memory_.size(); }

  // Returns the thread that this access races with.
  int touch(uintptr_t address, uint64_t bytes, bool writes, int thread);

 private:
  struct Touch {
    int64_t time = -1;
    int thread = 0;
  };
  // Three readers stand for all: whoever races with any reader races with one of them.
  struct History {
    Touch write, read, read_by_other_lane, read_by_other_warp;
  };

  uintptr_t start() const { return reinterpret_cast<uintptr_t>(memory_.data()); }
  bool races(const Touch& earlier, int thread) const;

  std::span<std::byte> memory_;
  std::vector<std::byte> saved_;
  std::vector<History> history_;  // by byte; a wider access looks at the even ones only
  uint64_t touched_begin_ = 0;
  uint64_t touched_end_ = 0;
  int64_t now_ = 0;
  int64_t block_barrier_ = 0;
  std::array<int64_t, 32> warp_barriers_{};
};

}  // namespace strata::emulator
