#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

namespace strata::emulator {

enum class Scope : uint8_t {
  block,   // shared memory
  launch,  // device memory
};

struct Race {
  int thread = 0;
  bool in_another_block = false;
};

// Finds two threads of a launch that touch the same bytes, one of them writing, with no barrier between them.
// Shuffles order nothing, and nothing orders two blocks.
//
// Its memory is fixed: an access is forgotten when another comes a multiple of 256 KiB away. So it can miss a
// race in a large launch, but it invents none.
class Races {
 public:
  void begin_launch() { launch_start_ = ++now_; }
  void begin_block() { block_start_ = block_barrier_ = ++now_; }
  void pass_block_barrier() { block_barrier_ = ++now_; }
  void pass_warp_barrier(int warp) { warp_barriers_[warp] = ++now_; }

  std::optional<Race> touch(Scope scope, uintptr_t address, uint64_t bytes, bool writes, int thread);

 private:
  static constexpr size_t kCells = 1 << 17;

  struct Touch {
    uint64_t time : 54 = 0;
    uint64_t thread : 10 = 0;
  };

  // Of two bytes. Three readers stand for all: whoever races with any reader races with one of them.
  struct Cell {
    uintptr_t address = 0;
    Touch write, read, read_by_other_lane, read_by_other_warp;
  };

  bool races(Touch earlier, Touch later, uint64_t since) const;

  std::vector<Cell> shared_cells_{kCells};
  std::vector<Cell> device_cells_{kCells};
  uint64_t now_ = 0;
  uint64_t launch_start_ = 0;
  uint64_t block_start_ = 0;
  uint64_t block_barrier_ = 0;
  std::array<uint64_t, 32> warp_barriers_{};
};

}  // namespace strata::emulator
