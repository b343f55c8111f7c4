#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "parallel/program.h"

namespace strata {

// The arenas, cut at both ends of every buffer of a job. Two buffers share bytes exactly if they share a
// cell, so whatever is known about memory can be kept in a table with a row for each cell.
class Cells {
 public:
  explicit Cells(const std::vector<Program>& programs) {
    for (const Program& program : programs) {
      for (const Buffer& buffer : program.buffers) {
        cuts_.emplace_back(buffer.tier, buffer.offset);
        cuts_.emplace_back(buffer.tier, buffer.offset + buffer.bytes);
      }
    }
    std::sort(cuts_.begin(), cuts_.end());
    cuts_.erase(std::unique(cuts_.begin(), cuts_.end()), cuts_.end());
  }

  size_t count() const { return cuts_.size(); }

  // The rows of `table` that stand for the buffer's bytes.
  template <typename Table>
  auto rows(Table& table, const Buffer& buffer) const {
    const size_t first = find(buffer.tier, buffer.offset);
    return std::span(table).subspan(first, find(buffer.tier, buffer.offset + buffer.bytes) - first);
  }

 private:
  size_t find(Tier tier, int64_t offset) const {
    return std::lower_bound(cuts_.begin(), cuts_.end(), std::pair(tier, offset)) - cuts_.begin();
  }

  std::vector<std::pair<Tier, int64_t>> cuts_;
};

}  // namespace strata
