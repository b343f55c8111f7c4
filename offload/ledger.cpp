#include "offload/ledger.h"

namespace strata::offload {

void Ledger::forget(int64_t offset, int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  auto entry = entries_.lower_bound(offset);
  if (entry != entries_.begin()) {
    const auto before = std::prev(entry);
    if (before->first + before->second.bytes > offset) entries_.erase(before);
  }
  if (entry != entries_.end() && entry->first == offset) {
    entry->second.bytes = bytes;
    entry->second.checksums.clear();
    ++entry;
  }
  entries_.erase(entry, entries_.lower_bound(offset + bytes));
}

void Ledger::record(int64_t offset, int64_t bytes, std::span<const uint64_t> checksums) {
  const std::scoped_lock lock(mutex_);
  Entry& entry = entries_[offset];
  entry.bytes = bytes;
  entry.checksums.assign(checksums.begin(), checksums.end());
}

bool Ledger::look_up(int64_t offset, int64_t bytes, std::vector<uint64_t>& checksums) const {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(offset);
  if (found == entries_.end()) return false;
  const Entry& entry = found->second;
  if (entry.bytes != bytes || entry.checksums.empty()) return false;
  checksums.insert(checksums.end(), entry.checksums.begin(), entry.checksums.end());
  return true;
}

}  // namespace strata::offload
