#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "core/text_decoder.h"
#include "data/readers/byte_stream.h"
#include "data/readers/reader.h"

namespace strata::data {

inline constexpr std::string_view kNameTheEncoding =
    "Set data.encoding to the encoding that the file was saved in, by a name that `iconv -l` lists.";

// A window that moves through a text file, as UTF-8. CRLF or CR becomes LF.
class TextStream {
 public:
  TextStream(const std::filesystem::path& path, const RowOptions& options);

  // Reads one more block into the window. Returns the offset in the window of what is new.
  size_t extend();

  // Removes the first `bytes` from the window.
  std::string take(size_t bytes);

  std::string_view window() const { return window_; }
  bool is_exhausted() const { return has_started_ && ahead_.empty(); }  // the window reaches the file's end
  int64_t file_offset() const { return bytes_.file_offset(); }
  FileLine line() const { return {bytes_.path(), line_}; }  // at which the window starts

 private:
  std::string read_text();  // empty only at the end
  void refuse_utf8(std::string_view block);

  ByteStream bytes_;
  TextDecoder decoder_;
  std::string doubted_encoding_;  // the job's, until a byte beyond ASCII has borne it out
  std::string ahead_;             // the block after the window
  bool has_started_ = false;
  int64_t line_ = 1;
  std::string window_;
};

// Refuses text that is not UTF-8, naming the line. The text starts at `first`.
void check_utf8(std::string_view text, const FileLine& first);

}  // namespace strata::data
