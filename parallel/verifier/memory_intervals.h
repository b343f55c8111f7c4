#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "parallel/program.h"

namespace strata::inline parallel {

// The arenas, cut at both ends of every buffer of a job and of every part of state that an action binds. Two
// of these share bytes exactly if they share an interval, so whatever is known about memory can be kept in a
// table with a row for each interval.
class MemoryIntervals {
 public:
  explicit MemoryIntervals(const std::vector<Program>& programs) {
    const auto cut = [&](const Buffer& buffer, Range bytes) {
      cuts_.emplace_back(buffer.tier, bytes.first);
      cuts_.emplace_back(buffer.tier, bytes.end());
    };
    for (const Program& program : programs) {
      for (const Buffer& buffer : program.buffers) {
        if (!buffer.is_chunked()) cut(buffer, {buffer.offset, buffer.bytes});
      }
      for (const Action& action : program.actions) {
        for (const Binding& binding : action.bindings) {
          const Buffer& buffer = program.buffers[binding.buffer];
          if (binding.part) cut(buffer, buffer.bytes_of(binding.part));
        }
      }
    }
    std::sort(cuts_.begin(), cuts_.end());
    cuts_.erase(std::unique(cuts_.begin(), cuts_.end()), cuts_.end());
  }

  size_t count() const { return cuts_.size(); }

  // The rows of `table` that stand for all of the buffer's bytes, or for some.
  template <typename Table>
  auto rows(Table& table, const Buffer& buffer) const {
    return rows(table, buffer, {buffer.offset, buffer.bytes});
  }
  template <typename Table>
  auto rows(Table& table, const Buffer& buffer, Range bytes) const {
    const size_t first = find(buffer.tier, bytes.first);
    return std::span(table).subspan(first, find(buffer.tier, bytes.end()) - first);
  }

 private:
  size_t find(Tier tier, int64_t offset) const {
    return std::lower_bound(cuts_.begin(), cuts_.end(), std::pair(tier, offset)) - cuts_.begin();
  }

  std::vector<std::pair<Tier, int64_t>> cuts_;
};

}  // namespace strata::inline parallel
