#pragma once

#include <iconv.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace strata {

// Turns the bytes of a text file into UTF-8, a block at a time. A byte-order mark decides the encoding, and
// is dropped. UTF-8 passes through unchecked, for the parser of the text to refuse in its own terms.
class TextDecoder {
 public:
  // Whether iconv knows the name. Suffixes such as //IGNORE, which lose characters, are not accepted.
  static bool knows(const std::string& encoding);

  // `encoding` is that of a file without a mark; "" is UTF-8. Bytes that are not valid in it are an
  // InputError with `source`, the line and `way_out`.
  TextDecoder(std::string encoding, std::string source, std::string_view way_out);
  TextDecoder(const TextDecoder&) = delete;
  TextDecoder& operator=(const TextDecoder&) = delete;
  ~TextDecoder();

  // The first block holds the whole mark, if there is one. A later block may finish a character.
  std::string decode(std::string block, bool is_last);

 private:
  void start(std::string& block);

  std::string encoding_;
  std::string source_;
  std::string way_out_;
  iconv_t converter_ = nullptr;
  bool has_started_ = false;
  std::string unfinished_;
  int64_t line_ = 1;
};

}  // namespace strata
