// Plain text: the file is one document.

#include "core/text.h"
#include "data/readers/reader.h"
#include "data/readers/text_stream.h"
#include "data/tokenizer/unicode.h"

namespace strata::data {
namespace {

class TextReader final : public Reader {
 public:
  TextReader(const std::filesystem::path& path, const Encoding& encoding)
      : stream_(path, *encoding.rows), encoding_(encoding) {}

  std::optional<Chunk> next() override {
    if (stream_.is_exhausted()) return std::nullopt;
    const size_t bytes = read_to_cut();
    const DocumentEnds ends{.start = std::exchange(is_at_start_, false), .end = stream_.is_exhausted()};
    if (ends.start && bytes == 0) return std::nullopt;  // only a byte-order mark
    const FileLine line = stream_.line();
    return Chunk{stream_.file_offset(), [text = stream_.take(bytes), ends, path = line.path,
                                         number = line.number, encoding = encoding_](TokenBatch& batch) {
                   check_utf8(text, {path, number});
                   encoding.append_text(text, ends, {path, number}, batch);
                 }};
  }

 private:
  size_t read_to_cut() {
    const Tokenizer& tokenizer = encoding_.text_tokenizer(stream_.line());
    while (true) {
      const size_t known = stream_.extend();
      const std::string_view window = stream_.window();
      if (stream_.is_exhausted()) return window.size();
      if (const size_t cut = tokenizer.find_cut(window.substr(known)); cut > 0) return known + cut;
      if (std::ssize(window) > kMaxChunkBytes) {
        check_utf8(whole_characters(window), stream_.line());
        stream_.line().refuse(
            "more than {} of text from here on has no end of a word at which to divide the work, and that is "
            "the limit. Split it into several files.",
            format_bytes(kMaxChunkBytes));
      }
    }
  }

  TextStream stream_;
  Encoding encoding_;
  bool is_at_start_ = true;
};

}  // namespace

std::unique_ptr<Reader> open_text(const std::filesystem::path& path, const Encoding& encoding) {
  return std::make_unique<TextReader>(path, encoding);
}

}  // namespace strata::data
