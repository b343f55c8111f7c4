#include "tests/emulator/races.h"

namespace strata::emulator {

inline bool Races::races(Touch earlier, Touch later, uint64_t since) const {
  if (earlier.time < since) return false;
  if (earlier.time < block_start_) return true;
  if (earlier.time < block_barrier_ || earlier.thread == later.thread) return false;
  return earlier.thread / 32 != later.thread / 32 || earlier.time >= warp_barriers_[later.thread / 32];
}

std::optional<Race> Races::touch(Scope scope, uintptr_t address, uint64_t bytes, bool writes, int thread) {
  Cell* cells = (scope == Scope::block ? shared_cells_ : device_cells_).data();
  const uint64_t since = scope == Scope::block ? block_start_ : launch_start_;
  const Touch now{now_, static_cast<uint64_t>(thread)};
  const auto race_with = [&](Touch earlier) {
    return Race{static_cast<int>(earlier.thread), earlier.time < block_start_};
  };

  for (uintptr_t at = address; at < address + bytes; at += 2) {
    Cell& cell = cells[at / 2 % kCells];
    if (cell.address != at) cell = {.address = at};
    if (races(cell.write, now, since)) return race_with(cell.write);
    if (writes) {
      if (races(cell.read, now, since)) return race_with(cell.read);
      if (races(cell.read_by_other_lane, now, since)) return race_with(cell.read_by_other_lane);
      if (races(cell.read_by_other_warp, now, since)) return race_with(cell.read_by_other_warp);
      cell.write = now;
    } else if (cell.read.time < since || cell.read.time >= block_start_) {  // another block's read stays
      if (cell.read.thread / 32 != now.thread / 32) {
        cell.read_by_other_warp = cell.read;
      } else if (cell.read.thread != now.thread) {
        cell.read_by_other_lane = cell.read;
      }
      cell.read = now;
    }
  }
  return std::nullopt;
}

}  // namespace strata::emulator
