#pragma once

#include <filesystem>
#include <string_view>

#include "core/file.h"

namespace strata::models {

// A download in progress, in a file that no other process writes. That holds without locks, which some
// parallel file systems grant to everyone. Unless published, the file stays for a later run to go on from.
class PartialBlob {
 public:
  explicit PartialBlob(std::filesystem::path blob);
  PartialBlob(const PartialBlob&) = delete;
  PartialBlob& operator=(const PartialBlob&) = delete;
  ~PartialBlob();

  // Starts from the longest other partial file of at most `most_bytes`, and removes them all. The bytes are
  // copied, because their writer may be alive.
  void take_over_leftovers(int64_t most_bytes);

  const File& contents() const { return reader_; }
  int64_t size() const { return writer_.size(); }
  void append(std::string_view piece) { writer_.write(piece); }
  void clear();

  // Gives the contents the blob's name, in one step.
  void publish();

 private:
  std::filesystem::path blob_;
  File writer_;  // both stay usable after another process has removed the name
  File reader_;
};

// A name beside `path` that no other process chooses, on any host.
std::filesystem::path unique_sibling(const std::filesystem::path& path, std::string_view suffix);

}  // namespace strata::models
