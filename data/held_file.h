#pragma once

// A file of the user's that a job goes on reading for as long as it runs.

#include <cstdint>
#include <filesystem>
#include <optional>

#include "core/error.h"
#include "core/file.h"

namespace strata::data {

// The data that a job began with can no longer be read. What was trained so far is sound.
class DataLostError : public Error {
 public:
  using Error::Error;
};

// Every read gives the bytes that the file had at first, or throws a DataLostError.
class HeldFile {
 public:
  explicit HeldFile(const std::filesystem::path& path);

  // Goes on with a nameless copy in `folder`, which nothing can change. Does nothing if there is no room.
  void copy_into(const std::filesystem::path& folder);

  // Until this is called, the file may be moved, removed or replaced by another. Afterwards each read opens
  // it.
  void close() { file_.reset(); }

  const std::filesystem::path& path() const { return path_; }
  int64_t size() const { return stamp_.bytes; }

  // Safe from several threads at once.
  void read_at(int64_t offset, void* into, int64_t bytes) const;

 private:
  struct Stamp {
    uint64_t inode;
    int64_t bytes;
    int64_t modified_seconds;
    int64_t modified_nanoseconds;

    bool operator==(const Stamp&) const = default;
  };

  static Stamp stamp_of(const File& file);

  std::filesystem::path path_;
  std::optional<File> file_;
  Stamp stamp_;
};

}  // namespace strata::data
