#include "data/readers/text_stream.h"

#include <algorithm>

#include "data/tokenizer/stretch.h"
#include "data/tokenizer/unicode.h"

namespace strata {
namespace {

int64_t count_line_ends(std::string_view text) {
  int64_t count = 0;
  for (size_t offset = 0; (offset = text.find('\n', offset)) != std::string_view::npos; ++offset) ++count;
  return count;
}

}  // namespace

TextStream::TextStream(const std::filesystem::path& path, const RowOptions& options)
    : bytes_(path, Reader::kChunkBytes), decoder_(options.encoding, path, kNameTheEncoding) {
  ahead_ = read_text();
}

std::string TextStream::read_text() {
  while (true) {
    std::string block = bytes_.read();
    const bool is_last = block.empty();
    if (std::string text = decoder_.decode(std::move(block), is_last); is_last || !text.empty()) return text;
  }
}

size_t TextStream::extend() {
  std::string block = std::exchange(ahead_, read_text());
  if (block.ends_with('\r') && ahead_.starts_with('\n')) block.pop_back();
  has_started_ = true;
  const size_t known = window_.size();
  window_ += replace_all(replace_all(block, "\r\n", "\n"), "\r", "\n");
  return known;
}

std::string TextStream::take(size_t bytes) {
  std::string rest = window_.substr(bytes);
  window_.resize(bytes);
  line_ += count_line_ends(window_);
  return std::exchange(window_, std::move(rest));
}

void check_utf8(std::string_view text, const FileLine& first) {
  const size_t valid = valid_utf8_bytes(text);
  if (valid == text.size()) return;
  FileLine{first.path, first.number + count_line_ends(text.substr(0, valid)), first.is_row}.refuse(
      "the byte 0x{:02X} is not valid UTF-8 here. {}", static_cast<unsigned char>(text[valid]),
      kNameTheEncoding);
}

}  // namespace strata
