#include "tests/emulator/shared_memory.h"

#include <algorithm>
#include <cstring>

#include "tests/emulator/memory.h"

namespace strata::emulator {

void SharedMemory::begin_launch(std::span<std::byte> memory) {
  memory_ = memory;
  saved_.assign(memory.begin(), memory.end());
  history_.resize(std::max(history_.size(), memory.size()));
  touched_begin_ = 0;
  touched_end_ = memory.size();
}

void SharedMemory::end_launch() {
  std::copy(saved_.begin(), saved_.end(), memory_.begin());
}

void SharedMemory::begin_block() {
  if (touched_begin_ < touched_end_)
    std::memset(&memory_[touched_begin_], kPoison, touched_end_ - touched_begin_);
  touched_begin_ = memory_.size();
  touched_end_ = 0;
  pass_block_barrier();
}

bool SharedMemory::races(const Touch& earlier, int thread) const {
  if (earlier.time < block_barrier_ || earlier.thread == thread) return false;
  return earlier.thread / 32 != thread / 32 || earlier.time >= warp_barriers_[thread / 32];
}

int SharedMemory::touch(uintptr_t address, uint64_t bytes, bool writes, int thread) {
  const uint64_t begin = address - start();
  const uint64_t end = std::min<uint64_t>(begin + bytes, memory_.size());
  touched_begin_ = std::min(touched_begin_, begin);
  touched_end_ = std::max(touched_end_, end);
  for (uint64_t offset = begin; offset < end; offset += 2) {
    History& history = history_[offset];
    if (races(history.write, thread)) return history.write.thread;
    if (writes) {
      for (const Touch& read : {history.read, history.read_by_other_lane, history.read_by_other_warp}) {
        if (races(read, thread)) return read.thread;
      }
      history.write = {now_, thread};
    } else {
      if (history.read.thread / 32 != thread / 32) {
        history.read_by_other_warp = history.read;
      } else if (history.read.thread != thread) {
        history.read_by_other_lane = history.read;
      }
      history.read = {now_, thread};
    }
  }
  return kNoRace;
}

}  // namespace strata::emulator
