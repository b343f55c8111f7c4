#pragma once

// A file in the cache folder. Each page ends with its checksum, so a large file is checked as it is read, and
// opening it costs nothing.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "core/file.h"
#include "core/reporter.h"
#include "data/held_file.h"

namespace strata::data {

// Below this, to read all of something at each start costs less than the care to avoid it.
inline constexpr int64_t kLargeBytes = int64_t{64} << 20;

// The file has been removed, so that it is made again.
class DamagedCacheError : public DataLostError {
 public:
  using DataLostError::DataLostError;
};

class CacheFile {
 public:
  // Nothing if it is missing, or if its last page is damaged, or any page of a small one.
  static std::optional<CacheFile> open(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }
  int64_t size() const { return size_; }  // without the checksums, as in all offsets

  // Safe from several threads at once.
  void read_at(int64_t offset, void* into, int64_t bytes) const;

 private:
  friend class CacheWriter;

  CacheFile(File file, std::filesystem::path path);
  bool try_read(int64_t offset, std::span<char> into) const;

  File file_;
  std::filesystem::path path_;
  int64_t size_;
};

// Writes beside `path`, under a name that goes with the writer.
class CacheWriter {
 public:
  explicit CacheWriter(const std::filesystem::path& path);
  CacheWriter(const CacheWriter&) = delete;
  CacheWriter& operator=(const CacheWriter&) = delete;
  ~CacheWriter();

  void write(std::string_view bytes);
  void write(CacheWriter& other);  // all that it has been given

  // Only now does the file get that name.
  CacheFile commit(const std::filesystem::path& path);

 private:
  void end_page();
  CacheFile finish(const std::filesystem::path& path);

  File writer_;
  File reader_;
  std::string pages_;  // not yet written; the last has no checksum
  int64_t page_ = 0, page_bytes_ = 0;
};

template <typename Value>
std::string_view bytes_of(std::span<const Value> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

// Held while a cache file is built, so that other processes wait for it instead of repeating the work. The
// result is right without it too, as on a file system that has no locks.
class CacheLock {
 public:
  CacheLock(const std::filesystem::path& cache_file, Reporter& reporter);
  explicit CacheLock(const std::filesystem::path& cache_file);  // does not wait
  CacheLock(const CacheLock&) = delete;
  CacheLock& operator=(const CacheLock&) = delete;
  ~CacheLock();

  bool is_held() const { return is_held_; }

 private:
  File file_;
  bool is_held_;
};

}  // namespace strata::data
