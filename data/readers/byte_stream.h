#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

#include "core/file.h"

namespace strata::data {

// A file's bytes, with gzip or zstd undone.
class ByteStream {
 public:
  class Decompressor;

  ByteStream(const std::filesystem::path& path, int64_t block_bytes);
  ByteStream(const ByteStream&) = delete;
  ByteStream& operator=(const ByteStream&) = delete;
  ~ByteStream();

  // A block, or less at the end.
  std::string read();

  const std::filesystem::path& path() const { return file_.path(); }
  int64_t file_offset() const { return offset_; }
  bool is_compressed() const { return decompressor_ != nullptr; }

 private:
  std::string read_stored();

  File file_;
  int64_t size_;
  int64_t block_bytes_;
  int64_t offset_ = 0;
  std::unique_ptr<Decompressor> decompressor_;
  std::string compressed_;  // read, and not yet used
};

}  // namespace strata::data
