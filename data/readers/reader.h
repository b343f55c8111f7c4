#pragma once

// What a file format implements. To add one, write its reader and name it in format.cpp.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>

#include "core/error.h"
#include "core/row_options.h"
#include "data/token_batch.h"
#include "data/tokenizer.h"

namespace strata::data {

// A line of a file, for messages.
struct FileLine {
  const std::filesystem::path& path;
  int64_t number;
  bool is_row = false;  // in a file that has no lines

  template <typename Fault = InputError, typename... Args>
  [[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) const {
    throw Fault("{}:{}{}: {}", path.string(), is_row ? " row " : "", number,
                fmt::format(format, std::forward<Args>(args)...));
  }
};

class LazyChatTemplate;

struct Encoding {
  const Tokenizer* tokenizer;  // may be null
  int64_t vocabulary_size;     // the model's
  const RowOptions* rows;
  const LazyChatTemplate* chat;  // null if the job has no chat template

  // Throws an InputError that names no file.
  void check_vocabulary(std::span<const int32_t> ids) const;

  // Refuses unless there is a tokenizer that can end a document.
  const Tokenizer& text_tokenizer(const FileLine& line) const;

  // Ends the document that starts at ids[first] with one end-of-sequence token, whether or not it has one
  // already. Returns whether it had.
  bool end_once(std::vector<int32_t>& ids, size_t first) const;

  // Appends the ids of a document's text, or of a part, and the end-of-sequence token after its end.
  void append_text(std::string_view text, DocumentEnds ends, const FileLine& line, TokenBatch& batch) const;
};

// A part of a file that has been read, and can be encoded on any thread.
struct Chunk {
  int64_t file_offset;  // how far the file has been read, for progress
  std::function<void(TokenBatch&)> encode;
};

// Divides a file into chunks. One thread at a time calls it, so all that is slow belongs in Chunk::encode.
class Reader {
 public:
  static constexpr int64_t kChunkBytes = int64_t{256} << 10;
  static constexpr int64_t kMaxChunkBytes = int64_t{64} << 20;  // a row, or text that cannot be cut

  virtual ~Reader() = default;

  // Nothing after the last. A chunk may outlive its reader.
  virtual std::optional<Chunk> next() = 0;
};

std::unique_ptr<Reader> open_text(const std::filesystem::path& path, const Encoding& encoding);
std::unique_ptr<Reader> open_jsonl(const std::filesystem::path& path, const Encoding& encoding);
std::unique_ptr<Reader> open_json(const std::filesystem::path& path, const Encoding& encoding);
std::unique_ptr<Reader> open_csv(const std::filesystem::path& path, const Encoding& encoding);
std::unique_ptr<Reader> open_tsv(const std::filesystem::path& path, const Encoding& encoding);
std::unique_ptr<Reader> open_table(const std::filesystem::path& path, const Encoding& encoding);

}  // namespace strata::data
