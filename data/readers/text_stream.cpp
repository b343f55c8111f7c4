#include "data/readers/text_stream.h"

#include <algorithm>

#include "data/text.h"
#include "data/tokenizer/unicode.h"

namespace strata::data {
namespace {

int64_t count_line_ends(std::string_view text) {
  int64_t count = 0;
  for (size_t offset = 0; (offset = text.find('\n', offset)) != std::string_view::npos; ++offset) ++count;
  return count;
}

}  // namespace

TextStream::TextStream(const std::filesystem::path& path, const RowOptions& options)
    : bytes_(path, Reader::kChunkBytes), decoder_(options.encoding, path, kNameTheEncoding) {
  if (plain_name(options.encoding) != "utf8") doubted_encoding_ = options.encoding;
  ahead_ = read_text();
}

// Any bytes are valid in an encoding such as Windows-1252, so it would garble a job's UTF-8 files in silence.
// Text in another encoding is next to never valid UTF-8 as well.
void TextStream::refuse_utf8(std::string_view block) {
  constexpr size_t kMostCutBytes = 3;  // of a character at the end of the block
  const size_t ascii =
      std::ranges::find_if(block, [](unsigned char byte) { return byte > 0x7f; }) - block.begin();
  if (ascii == block.size()) return;
  const std::string encoding = std::exchange(doubted_encoding_, {});
  const size_t valid = valid_utf8_bytes(block);
  const bool may_be_cut = std::ssize(block) >= Reader::kChunkBytes;
  if (block.starts_with(kByteOrderMark) || valid == ascii ||
      valid + (may_be_cut ? kMostCutBytes : 0) < block.size())
    return;
  throw InputError(
      "{}: the file is valid UTF-8, which data.encoding {} would garble. Give the encoding only to the "
      "sources that need it, as in data.train: [{{path: FILE, encoding: {}}}], or save them all as UTF-8.",
      bytes_.path().string(), encoding, encoding);
}

std::string TextStream::read_text() {
  while (true) {
    std::string block = bytes_.read();
    const bool is_last = block.empty();
    if (!doubted_encoding_.empty()) refuse_utf8(block);
    if (std::string text = decoder_.decode(std::move(block), is_last); is_last || !text.empty()) return text;
  }
}

size_t TextStream::extend() {
  std::string block = std::exchange(ahead_, read_text());
  if (block.ends_with('\r') && ahead_.starts_with('\n')) block.pop_back();
  has_started_ = true;
  const size_t known = window_.size();
  window_ += with_unix_line_ends(block);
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

}  // namespace strata::data
