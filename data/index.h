#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "data/cache_file.h"
#include "data/token_store.h"

namespace strata::data {

// Some tables that it takes a walk over all of a store's documents to fill. For a small store they lie in
// memory. For a large one the first process writes them to the cache, and all read just the entries that they
// need. What is damaged there is made again, also in mid-run.
class Index {
 public:
  using Append = std::function<void(int table, std::string_view bytes)>;
  using Fill = std::function<void(const Append&)>;

  // `purpose` is all that the tables depend on, beside the store. Keeps `fill`, and a reference to the store.
  Index(const TokenStore& store, std::string_view purpose, int tables, Fill fill, Reporter& reporter);

  // Differs where the tables do.
  const std::string& identity() const { return identity_; }

  template <typename Entry>
  int64_t count(int table) const {
    return (starts_[table + 1] - starts_[table]) / int64_t{sizeof(Entry)};
  }

  // Safe from several threads at once.
  template <typename Entry>
  void read(int table, int64_t first, std::span<Entry> into) const {
    read_at(starts_[table] + first * int64_t{sizeof(Entry)}, std::as_writable_bytes(into));
  }
  template <typename Entry>
  Entry at(int table, int64_t number) const {
    Entry entry{};
    read<Entry>(table, number, {&entry, 1});
    return entry;
  }

 private:
  std::shared_ptr<const CacheFile> open_or_build(Reporter& reporter) const;
  std::shared_ptr<const CacheFile> open() const;
  void read_at(int64_t offset, std::span<std::byte> into) const;

  const TokenStore::Origin& origin_;
  std::string identity_;
  std::filesystem::path path_;
  Fill fill_;
  std::vector<int64_t> starts_;  // of each table, and the end
  std::string memory_;

  mutable std::mutex mutex_;  // guards the pointer
  mutable std::shared_ptr<const CacheFile> file_;
};

}  // namespace strata::data
