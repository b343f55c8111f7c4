#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "core/file.h"
#include "data/readers/reader.h"

namespace strata {

// A window that moves through a text file. A byte-order mark is dropped, and CRLF or CR becomes LF.
class TextStream {
 public:
  explicit TextStream(const std::filesystem::path& path);

  // Reads one more block into the window. Returns the offset in the window of what is new.
  size_t extend();

  // Removes the first `bytes` from the window.
  std::string take(size_t bytes);

  std::string_view window() const { return window_; }
  bool is_exhausted() const { return offset_ == size_; }  // the window reaches the end of the file
  int64_t file_offset() const { return offset_; }
  FileLine line() const { return {file_.path(), line_}; }  // at which the window starts

 private:
  File file_;
  int64_t size_;
  int64_t offset_ = 0;
  int64_t line_ = 1;
  std::string window_;
};

// Refuses text that is not UTF-8, naming the line. The text starts at `first`.
void check_utf8(std::string_view text, const FileLine& first);

}  // namespace strata
