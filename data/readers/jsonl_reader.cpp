// JSON Lines: each line is a document, as {"text": ...} or {"input_ids": [...], "labels": [...]}.

#include <simdjson.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "core/json.h"
#include "core/text.h"
#include "data/readers/reader.h"
#include "data/readers/text_stream.h"
#include "data/tokenizer/unicode.h"

namespace strata {
namespace {

namespace dom = simdjson::dom;

constexpr std::array<std::string_view, 8> kConversationFields = {
    "messages", "conversations", "conversation", "instruction", "prompt", "completion", "chosen", "rejected"};

// Other trainers choose targets with these. Ignoring one would train on the wrong tokens.
constexpr std::array<std::string_view, 4> kMaskFields = {"loss_mask", "completion_mask", "assistant_masks",
                                                         "target_ids"};

template <typename List>
bool is_among(std::string_view key, const List& list) {
  return std::find(list.begin(), list.end(), key) != list.end();
}

std::string show(dom::element value) {
  return quote(simdjson::minify(value));
}

// Data frames write 7 as 7.0.
std::optional<int64_t> whole_number(dom::element value) {
  if (int64_t whole = 0; value.get(whole) == simdjson::SUCCESS) return whole;
  double real = 0;
  if (value.get(real) != simdjson::SUCCESS || real != std::trunc(real) || std::abs(real) > 0x1p53)
    return std::nullopt;
  return static_cast<int64_t>(real);
}

// One line's object.
class Row {
 public:
  Row(dom::object fields, const FileLine& line, const Encoding& encoding)
      : fields_(fields), line_(line), encoding_(encoding) {}

  void append_to(TokenBatch& batch) const {
    if (const auto ids = field("input_ids")) return append_tokens(*ids, batch);
    const auto value = field("text");
    if (!value) refuse_unknown_form();
    std::string_view text;
    if (value->get(text) != simdjson::SUCCESS)
      line_.refuse("\"text\" must be a string, not {}.", show(*value));
    encoding_.append_text(text, {}, line_, batch);
  }

 private:
  // A null counts as absent: that is how a table writes a column that a row lacks.
  std::optional<dom::element> field(std::string_view key) const {
    std::optional<dom::element> found;
    for (const dom::key_value_pair member : fields_) {
      if (member.key != key) continue;
      if (found) line_.refuse("the field \"{}\" is repeated.", key);
      found = member.value;
    }
    return found && !found->is_null() ? found : std::nullopt;
  }

  [[noreturn]] void refuse_unknown_form() const {
    constexpr size_t kMostNamed = 8;
    std::string names, hint;
    size_t count = 0;
    for (const dom::key_value_pair member : fields_) {
      if (is_among(member.key, kConversationFields)) {
        line_.refuse(
            "the field {} marks a conversation, instruction or preference row, which is not supported. Write "
            "rows as {{\"text\": ...}}, or as {{\"input_ids\": ..., \"labels\": ...}}.",
            quote(member.key));
      }
      if (++count > kMostNamed) continue;
      names += (names.empty() ? "" : ", ") + quote(member.key) + (member.value.is_null() ? " (null)" : "");
      const std::string meant = nearest_word(member.key, {"text", "input_ids"});
      if (!meant.empty() && meant != member.key)
        hint = fmt::format(" Rename {} to \"{}\".", quote(member.key), meant);
    }
    line_.refuse("a row needs \"text\" or \"input_ids\", and this one has {}{}.{}",
                 names.empty() ? "no fields" : names, count > kMostNamed ? " and more" : "", hint);
  }

  void refuse_lookalikes() const {
    for (const dom::key_value_pair member : fields_) {
      if (!member.value.is_array() || member.key == "input_ids" || member.key == "labels" ||
          member.key == "attention_mask") {
        continue;
      }
      const std::string meant = nearest_word(member.key, {"labels", "attention_mask"});
      if (!meant.empty() && !field(meant)) {
        line_.refuse("the field {} would be ignored. Rename it to \"{}\", or remove it.", quote(member.key),
                     meant);
      }
      if (is_among(member.key, kMaskFields)) {
        line_.refuse(
            "the field {} is not supported. Remove it and give \"labels\", with -100 for tokens without "
            "loss.",
            quote(member.key));
      }
    }
  }

  // Read as one document, the documents of a row that another tool packed would attend to each other.
  void refuse_packed(const std::vector<int32_t>& mask) const {
    const auto refuse = [&](std::string_view name) {
      line_.refuse(
          "\"{}\" shows that the row holds several documents. Write each as its own row; Strata packs them.",
          name);
    };
    const auto list = [&](std::string_view name) -> std::optional<dom::array> {
      const auto value = field(name);
      if (dom::array items; value && value->get(items) == simdjson::SUCCESS) return items;
      return std::nullopt;
    };
    if (const auto lengths = list("seq_lengths"); lengths && lengths->size() > 1) refuse("seq_lengths");
    if (const auto ends = list("cu_seqlens"); ends && ends->size() > 2) refuse("cu_seqlens");
    const auto positions = list("position_ids");
    if (!positions) return;
    size_t index = 0;
    int64_t previous = -1;
    for (const dom::element item : *positions) {
      const bool is_padding = index < mask.size() && mask[index] == 0;
      ++index;
      const std::optional<int64_t> position = whole_number(item);
      if (is_padding || !position) continue;
      if (*position <= std::exchange(previous, *position)) refuse("position_ids");
    }
  }

  // Appends a list of numbers from 0 to limit - 1, and returns its length.
  int64_t append_list(dom::element value, std::string_view name, int64_t limit,
                      std::vector<int32_t>& into) const {
    dom::array list;
    if (value.get(list) != simdjson::SUCCESS) {
      line_.refuse("\"{}\" must be a list of whole numbers, not {}.", name, show(value));
    }
    int64_t index = 0;
    for (const dom::element item : list) {
      const std::optional<int64_t> whole = whole_number(item);
      if (!whole) line_.refuse("{}[{}] must be a whole number, not {}.", name, index, show(item));
      const int64_t number = *whole;
      if ((number < 0 || number >= limit) && !(number == kIgnoredLabel && name == "labels")) {
        if (name == "attention_mask") line_.refuse("{}[{}] is {}, and must be 0 or 1.", name, index, number);
        line_.refuse("{}[{}] is {}, outside the model's vocabulary of {} (ids 0 to {}). {}", name, index,
                     number, limit, limit - 1,
                     name == "labels" ? "Use -100 for no loss." : "Tokenize with this model's tokenizer.");
      }
      into.push_back(static_cast<int32_t>(number));
      ++index;
    }
    return index;
  }

  // Appends a list that lines up with input_ids, if the row has it.
  bool append_aligned(std::string_view name, int64_t length, int64_t limit,
                      std::vector<int32_t>& into) const {
    const auto value = field(name);
    if (!value) return false;
    if (const int64_t count = append_list(*value, name, limit, into); count != length) {
      line_.refuse("\"{}\" has {} entries and \"input_ids\" has {}. They must line up, unshifted.", name,
                   count, length);
    }
    return true;
  }

  // Removes from the end of `values` what the mask marks as padding.
  static void remove_padding(const std::vector<int32_t>& mask, std::vector<int32_t>& values) {
    const size_t first = values.size() - mask.size();
    size_t kept = first;
    for (size_t i = 0; i < mask.size(); ++i) {
      if (mask[i] != 0) values[kept++] = values[first + i];
    }
    values.resize(kept);
  }

  void append_tokens(dom::element ids, TokenBatch& batch) const {
    refuse_lookalikes();
    const size_t first = batch.ids.size();
    const int64_t length = append_list(ids, "input_ids", encoding_.vocabulary_size, batch.ids);
    const bool has_labels = append_aligned("labels", length, encoding_.vocabulary_size, batch.labels);
    std::vector<int32_t> mask;
    append_aligned("attention_mask", length, 2, mask);
    remove_padding(mask, batch.ids);
    if (has_labels) remove_padding(mask, batch.labels);
    refuse_packed(mask);
    if (batch.ids.size() == first) {
      line_.refuse("\"input_ids\" is {}. Remove the row.", length == 0 ? "empty" : "all padding");
    }
    batch.end_document(true);
  }

  dom::object fields_;
  const FileLine& line_;
  const Encoding& encoding_;
};

[[noreturn]] void refuse_syntax(std::string_view text, simdjson::error_code error, const FileLine& line) {
  check_utf8(text, line);
  if (error == simdjson::DEPTH_ERROR)
    line.refuse("the row is nested more than {} levels deep.", Json::kMaxDepth);
  std::string cause = simdjson::error_message(error);
  try {
    Json::parse(text, "");  // the slower parser names the column and what it expected
  } catch (const InputError& problem) {
    const std::string_view message = problem.what();
    if (const size_t column = message.find("column "); column != std::string_view::npos)
      cause = message.substr(column);
  }
  line.refuse("not valid JSON: {} Each line must be one whole JSON object; this one is {}.", cause,
              quote(text));
}

// A whole number past 64 bits, such as a hash in a field of its own, is valid JSON that only the slower
// parser reads. That writes it back as a real.
simdjson::error_code parse_row(dom::parser& parser, std::string_view row, dom::element& value) {
  const simdjson::error_code error = parser.parse(row.data(), row.size(), false).get(value);
  if (error != simdjson::NUMBER_ERROR) return error;
  try {
    return parser.parse(Json::parse(row, "").dump()).get(value);
  } catch (const InputError&) {
    return error;
  }
}

void encode_rows(std::string text, FileLine line, const Encoding& encoding, TokenBatch& batch) {
  const size_t bytes = text.size();
  text.append(simdjson::SIMDJSON_PADDING, '\0');
  dom::parser parser;
  if (parser.allocate(bytes, Json::kMaxDepth + 1) != simdjson::SUCCESS) throw std::bad_alloc();
  for (size_t offset = 0; offset < bytes; ++line.number) {
    const size_t end = std::min(text.find('\n', offset), bytes);
    std::string_view row(text.data() + offset, end - offset);
    offset = end + 1;
    if (row.starts_with(kByteOrderMark)) row.remove_prefix(kByteOrderMark.size());  // files were joined
    if (row.find_first_not_of(" \t") == std::string_view::npos) continue;
    dom::element value;
    if (const auto error = parse_row(parser, row, value); error != simdjson::SUCCESS)
      refuse_syntax(row, error, line);
    dom::object fields;
    if (value.get(fields) != simdjson::SUCCESS) {
      line.refuse("a row must be a JSON object such as {{\"text\": ...}}, not {}.", quote(row));
    }
    Row(fields, line, encoding).append_to(batch);
  }
}

class JsonlReader final : public Reader {
 public:
  JsonlReader(const std::filesystem::path& path, const Encoding& encoding)
      : stream_(path), encoding_(encoding) {}

  std::optional<Chunk> next() override {
    if (stream_.is_exhausted()) return std::nullopt;
    const size_t bytes = read_to_line_end();
    const FileLine line = stream_.line();
    return Chunk{stream_.file_offset(), [text = stream_.take(bytes), path = line.path, number = line.number,
                                         encoding = encoding_](TokenBatch& batch) mutable {
                   encode_rows(std::move(text), {path, number}, encoding, batch);
                 }};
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

}  // namespace

std::unique_ptr<Reader> open_jsonl(const std::filesystem::path& path, const Encoding& encoding) {
  return std::make_unique<JsonlReader>(path, encoding);
}

}  // namespace strata
