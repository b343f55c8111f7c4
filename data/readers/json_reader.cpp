// JSON Lines, and JSON whose rows may span lines: one array of them, or one after another.

#include <algorithm>

#include "core/text.h"
#include "data/readers/rows.h"
#include "data/readers/text_stream.h"

namespace strata::data {
namespace {

class JsonlReader final : public Reader {
 public:
  JsonlReader(const std::filesystem::path& path, const Encoding& encoding)
      : stream_(path, *encoding.rows), encoding_(encoding) {}

  std::optional<Chunk> next() override {
    if (stream_.is_exhausted()) return std::nullopt;
    const size_t bytes = read_to_line_end();
    const FileLine line = stream_.line();
    RowBlock block{line.path, stream_.take(bytes)};
    block.split_lines(line.number);
    return make_chunk(std::move(block), stream_.file_offset(), encoding_);
  }

 private:
  size_t read_to_line_end() {
    while (true) {
      const size_t known = stream_.extend();
      const std::string_view window = stream_.window();
      if (std::min(window.find('\n', known), window.size()) > kMaxChunkBytes) {
        stream_.line().refuse(
            "the line is longer than {}, which is the limit. Split the row, or use a text file.",
            format_bytes(kMaxChunkBytes));
      }
      if (stream_.is_exhausted()) return window.size();
      if (const size_t end = window.substr(known).rfind('\n'); end != std::string_view::npos)
        return known + end + 1;
    }
  }

  TextStream stream_;
  Encoding encoding_;
};

// Finds where rows start and end, and leaves what is wrong within one to the parser.
class JsonReader final : public Reader {
 public:
  JsonReader(const std::filesystem::path& path, const Encoding& encoding)
      : stream_(path, *encoding.rows), encoding_(encoding) {}

  std::optional<Chunk> next() override {
    RowBlock block{stream_.line().path};
    for (scan(block); block.rows.empty(); scan(block)) {
      if (stream_.is_exhausted()) return finish(std::move(block));
      if (depth_ == 0) stream_.take(std::exchange(scanned_, 0));
      if (std::ssize(stream_.window()) > kMaxChunkBytes) {
        FileLine{block.path, row_.line}.refuse(
            "the row that starts here is not closed within {}, which is the limit. The file must be a list "
            "of rows.",
            format_bytes(kMaxChunkBytes));
      }
      stream_.extend();
    }
    const size_t bytes = block.rows.back().end;
    block.text = stream_.take(bytes);
    scanned_ -= bytes;
    if (depth_ > 0) row_.begin -= bytes;
    return make_chunk(std::move(block), stream_.file_offset(), encoding_);
  }

 private:
  enum class Place : uint8_t { start, between_objects, after_bracket, after_comma, after_row, after_array };

  std::optional<Chunk> finish(RowBlock block) {
    if (std::exchange(depth_, 0) > 0) {
      block.text = stream_.take(std::exchange(scanned_, 0));
      block.rows.push_back({row_.begin, block.text.size(), row_.line});
      return make_chunk(std::move(block), stream_.file_offset(), encoding_);
    }
    if (place_ == Place::after_bracket || place_ == Place::after_comma || place_ == Place::after_row)
      FileLine{block.path, line_}.refuse(
          "the file ends before the ] that closes its list. It may have been cut off.");
    return std::nullopt;
  }

  void scan(RowBlock& block) {
    const std::string_view text = stream_.window();
    for (; scanned_ < text.size(); line_ += text[scanned_++] == '\n' ? 1 : 0) {
      const char letter = text[scanned_];
      if (depth_ > 0) {
        if (ends_row(letter)) block.rows.push_back({row_.begin, scanned_ + 1, row_.line});
      } else if (!accept_between_rows(letter)) {
        if (!block.rows.empty()) return;  // one of those may be the cause
        FileLine{block.path, line_}.refuse("not valid here: {}. {}", quote(text.substr(scanned_, 40)),
                                           place_ == Place::after_row ? "A comma or ] must follow a row."
                                           : place_ == Place::after_array
                                               ? "The list of rows has ended."
                                               : "A row must be a JSON object such as {\"text\": ...}.");
      }
    }
  }

  bool ends_row(char letter) {
    if (!is_in_string_) {
      depth_ += letter == '{' || letter == '[' ? 1 : letter == '}' || letter == ']' ? -1 : 0;
      is_in_string_ = letter == '"';
    } else if (letter == '\n') {  // a quote is missing
      depth_ = 0;
      is_in_string_ = is_escaped_ = false;
    } else if (!std::exchange(is_escaped_, false)) {
      is_escaped_ = letter == '\\';
      is_in_string_ = letter != '"';
    }
    return depth_ == 0;
  }

  bool accept_between_rows(char letter) {
    if (std::string_view(" \t\n\xef\xbb\xbf").find(letter) != std::string_view::npos)
      return true;  // joined files
    const bool is_in_array = place_ != Place::start && place_ != Place::between_objects;
    if (letter == '{' && place_ != Place::after_row && place_ != Place::after_array) {
      place_ = is_in_array ? Place::after_row : Place::between_objects;
      row_ = {scanned_, 0, line_};
      depth_ = 1;
    } else if (letter == '[' && place_ == Place::start) {
      place_ = Place::after_bracket;
    } else if (letter == ',' && place_ == Place::after_row) {
      place_ = Place::after_comma;
    } else if (letter == ']' && is_in_array && place_ != Place::after_array) {
      place_ = Place::after_array;
    } else {
      return false;
    }
    return true;
  }

  TextStream stream_;
  Encoding encoding_;
  Place place_ = Place::start;
  RowBlock::Entry row_{};  // the one that is open, if depth_ > 0
  size_t scanned_ = 0;
  int64_t line_ = 1;
  int64_t depth_ = 0;
  bool is_in_string_ = false;
  bool is_escaped_ = false;
};

}  // namespace

std::unique_ptr<Reader> open_jsonl(const std::filesystem::path& path, const Encoding& encoding) {
  return std::make_unique<JsonlReader>(path, encoding);
}

std::unique_ptr<Reader> open_json(const std::filesystem::path& path, const Encoding& encoding) {
  return std::make_unique<JsonReader>(path, encoding);
}

}  // namespace strata::data
