#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <span>
#include <vector>

namespace strata::offload {

// Which extents a store holds, and the checksums of their pieces. It is kept in memory, so a write that the
// disk lost or misplaced is caught too. Safe from several threads; rewriting an extent allocates nothing.
class Ledger {
 public:
  // Before a write: forgets every extent that overlaps this one.
  void forget(int64_t offset, int64_t bytes);
  // After it.
  void record(int64_t offset, int64_t bytes, std::span<const uint64_t> checksums);
  // Appends the extent's checksums, or gives false if there is no such extent.
  bool look_up(int64_t offset, int64_t bytes, std::vector<uint64_t>& checksums) const;

 private:
  struct Entry {
    int64_t bytes = 0;
    std::vector<uint64_t> checksums;  // empty while it is being written
  };

  mutable std::mutex mutex_;
  std::map<int64_t, Entry> entries_;  // by offset; none overlap
};

}  // namespace strata::offload
