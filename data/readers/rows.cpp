#include "data/readers/rows.h"

#include <simdjson.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <utility>

#include "core/json.h"
#include "core/text.h"
#include "data/chat/training_marks.h"
#include "data/readers/conversations.h"
#include "data/readers/row_forms.h"
#include "data/readers/text_stream.h"
#include "data/readers/unused_fields.h"
#include "data/text.h"
#include "data/tokenizer/unicode.h"

namespace strata::data {
namespace {

namespace dom = simdjson::dom;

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

Json to_json(dom::element value) {
  switch (value.type()) {
    case dom::element_type::ARRAY: {
      Json::Array items;
      for (const dom::element item : dom::array(value)) items.push_back(to_json(item));
      return items;
    }
    case dom::element_type::OBJECT: {
      Json::Object members;
      for (const dom::key_value_pair member : dom::object(value))
        members.emplace_back(member.key, to_json(member.value));
      return members;
    }
    case dom::element_type::STRING:
      return std::string(std::string_view(value));
    case dom::element_type::BOOL:
      return bool(value);
    case dom::element_type::INT64:
      return int64_t(value);
    default:
      return value.is_null() ? Json() : Json(double(value));
  }
}

class Row {
 public:
  Row(dom::object fields, const FileLine& line, const Encoding& encoding)
      : fields_(fields), line_(line), encoding_(encoding) {
    for (const dom::key_value_pair member : fields) {
      const std::string_view name = column_meant(member.key, *encoding.rows);
      if (name.empty()) continue;
      const bool is_renamed = encoding.rows->columns.contains(name) &&
                              is_same_name(encoding.rows->columns.find(name)->second, member.key);
      Known& known = known_[index_of(name)];
      if (known.value && known.is_renamed == is_renamed) line_.refuse("the field \"{}\" is repeated.", name);
      if (!known.is_renamed) known = {member.key, member.value, is_renamed};
    }
  }

  void append_to(TokenBatch& batch) const {
    const RowForm& form = choose_form(/*counts_empty=*/false);
    if (has_empty_mark() && &form != &choose_form(/*counts_empty=*/true)) batch.mark_revised("empty cell");
    Json row = take_fields(form, batch.tally);
    const UnusedFields unused = {form, row, unused_fields(form), *encoding_.rows, line_};
    if (const std::string mark = unused.mark_against_training(); !mark.empty()) {
      RowTally::count(batch.tally.left_out,
                      fmt::format("of the rows, whose {} says not to train on them", quote(mark)));
      return batch.mark_revised("marked row");
    }
    unused.refuse_losses();
    RowTally::count(batch.tally.forms, std::string(form.name));
    if (ignores_what_it_could_read(form)) batch.mark_revised("ignored column");
    if (form.name == "input_ids") return append_tokens(*field("input_ids"), batch);
    if (form.conversation)
      return append_conversation(std::move(row), *form.conversation, encoding_, line_, batch);
    std::string_view text;
    if (field("text")->get(text) != simdjson::SUCCESS)
      line_.refuse("\"text\" must be a string, not {}.", show(*field("text")));
    encoding_.append_text(text, {}, line_, batch);
  }

 private:
  struct Known {
    std::string_view key;  // as the row spells it
    std::optional<dom::element> value;
    bool is_renamed = false;
  };

  static size_t index_of(std::string_view name) {
    return std::ranges::find(kColumnNames, name) - kColumnNames.begin();
  }

  // A null counts as absent: that is how a table writes a column that a row lacks.
  std::optional<dom::element> field(std::string_view name) const {
    std::optional<dom::element> found;
    if (index_of(name) < kRowColumns) {
      found = known_[index_of(name)].value;
    } else if (dom::element value;
               fields_[name].get(value) == simdjson::SUCCESS && !encoding_.rows->ignores(name)) {
      found = value;
    }
    return found && !found->is_null() ? found : std::nullopt;
  }

  bool is_empty(std::string_view name) const {
    std::string_view text;
    return field(name) && field(name)->get(text) == simdjson::SUCCESS && text.empty();
  }

  bool has_empty_mark() const {
    return std::ranges::any_of(kForms, [&](const RowForm& form) { return is_empty(form.marks[0]); });
  }

  // A table has an empty cell for each field that a row lacks, so a form of only those comes last.
  const RowForm& choose_form(bool counts_empty) const {
    const RowForm* best = nullptr;
    int best_merit = 0;
    for (const RowForm& form : kForms) {
      bool is_whole = true, is_named = false, is_blank = !counts_empty;
      for (const std::string_view mark : form.marks) {
        is_whole = is_whole && (mark.empty() || field(mark));
        is_blank = is_blank && (mark.empty() || is_empty(mark));
        is_named = is_named || (!mark.empty() && known_[index_of(mark)].is_renamed);
      }
      if (!is_whole) continue;
      const bool lacks_template = form.conversation && encoding_.chat == nullptr;
      const int merit = (is_blank ? 0 : 3) + (is_named ? 3 : lacks_template ? 1 : 2);
      if (merit > best_merit) best = &form;
      best_merit = std::max(best_merit, merit);
    }
    if (best == nullptr) refuse_unknown_form();
    return *best;
  }

  // Strata's name for the field if the form reads it, or else "".
  std::string_view use_of(std::string_view key, const RowForm& form) const {
    const std::string_view name = column_meant(key, *encoding_.rows);
    const bool is_used =
        !name.empty() && known_[index_of(name)].key == key &&
        (std::ranges::count(form.marks, name) > 0 || std::ranges::count(form.options, name) > 0);
    return is_used ? name : "";
  }

  // Counts the fields. Gives those that the form reads, under Strata's names, unless they are ids.
  Json take_fields(const RowForm& form, RowTally& tally) const {
    Json::Object used;
    for (const dom::key_value_pair member : fields_) {
      const std::string_view name = use_of(member.key, form);
      if (!name.empty() && known_[index_of(name)].is_renamed)
        RowTally::count(tally.renamed, std::string(name));
      if (member.value.is_null()) continue;
      if (name.empty()) {
        RowTally::count(tally.unused, std::string(member.key.substr(0, 256)));
      } else if (form.name != "input_ids") {
        used.emplace_back(name, to_json(member.value));
      }
    }
    return used;
  }

  Json::Object unused_fields(const RowForm& form) const {
    Json::Object unused;
    for (const dom::key_value_pair member : fields_) {
      if (member.value.is_null() || !use_of(member.key, form).empty() || encoding_.rows->ignores(member.key))
        continue;
      if (UnusedFields::may_matter(member.key, form)) unused.emplace_back(member.key, to_json(member.value));
    }
    return unused;
  }

  // Whether the row could give other tokens if data.columns ignored nothing.
  bool ignores_what_it_could_read(const RowForm& chosen) const {
    if (encoding_.rows->ignored.empty()) return false;
    std::vector<std::string_view> ignored;
    for (const dom::key_value_pair member : fields_) {
      if (encoding_.rows->ignores(member.key)) ignored.push_back(column_meant(member.key, {}));
    }
    const auto is_ignored = [&](std::string_view name) {
      return !name.empty() && std::ranges::count(ignored, name) > 0;
    };
    const auto is_there = [&](std::string_view name) {
      return name.empty() || field(name) || is_ignored(name);
    };
    return std::ranges::any_of(chosen.options, is_ignored) ||
           std::ranges::any_of(kForms, [&](const RowForm& form) {
             return std::ranges::any_of(form.marks, is_ignored) && std::ranges::all_of(form.marks, is_there);
           });
  }

  [[noreturn]] void refuse_unknown_form() const {
    constexpr size_t kMostNamed = 8;
    if (field("chosen") || field("rejected")) {
      line_.refuse(
          "the row holds a preference, which is not supported. To train on the chosen answers alone, set "
          "data.columns: {{completion: chosen}}, or {{messages: chosen}} if those are whole conversations.");
    }
    std::string names;
    size_t count = 0;
    for (const dom::key_value_pair member : fields_) {
      if (++count > kMostNamed) continue;
      names += (names.empty() ? "" : ", ") + quote(member.key) + (member.value.is_null() ? " (null)" : "");
    }
    line_.refuse(
        "a row needs {}, and this one has {}{}. Name your own fields as in data.columns: {{prompt: question, "
        "completion: answer}}.",
        kRowForms, names.empty() ? "no fields" : names, count > kMostNamed ? " and more" : "");
  }

  // Whether Strata has no name for the field, and the job does not ignore it.
  bool is_unknown(std::string_view key) const {
    return column_meant(key, *encoding_.rows).empty() && !encoding_.rows->ignores(key);
  }

  void refuse_lookalikes() const {
    for (const dom::key_value_pair member : fields_) {
      if (!member.value.is_array() || !is_unknown(member.key)) continue;
      const std::string meant = nearest_word(member.key, {"labels", "attention_mask"});
      if (!meant.empty() && !field(meant)) {
        line_.refuse("the field {} would be ignored. Rename it to \"{}\", or remove it.", quote(member.key),
                     meant);
      }
    }
  }

  void refuse_other_choices_of_targets() const {
    for (const dom::key_value_pair member : fields_) {
      const std::string plain = plain_name(member.key);
      const bool is_mask = member.value.is_array() && (plain.ends_with("mask") || plain.ends_with("masks")) &&
                           !plain.starts_with("specialtokens");
      if (member.value.is_null() || !(is_mask || plain.starts_with("promptlen")) || !is_unknown(member.key))
        continue;
      line_.refuse(
          "the field {0} is not supported. Give \"labels\", with -100 for tokens without loss; to train on "
          "all, set data.columns: {{ignore: [{0}]}}.",
          quote(member.key));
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
    if (!field("labels")) refuse_other_choices_of_targets();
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
    batch.end_document(DocumentKind::row);
  }

  dom::object fields_;
  const FileLine& line_;
  const Encoding& encoding_;
  std::array<Known, kRowColumns> known_{};
};

[[noreturn]] void refuse_syntax(std::string_view text, simdjson::error_code error, FileLine line) {
  check_utf8(text, line);
  if (error == simdjson::DEPTH_ERROR)
    line.refuse("the row is nested more than {} levels deep.", Json::kMaxDepth);
  std::string cause = simdjson::error_message(error);
  try {
    Json::parse(text, "");  // the slower parser names the place and what it expected
  } catch (const InputError& problem) {
    const std::string_view message = problem.what();
    const size_t own_line = message.find("line "), column = message.find("column ");
    if (column != std::string_view::npos) cause = message.substr(column);
    int64_t number = 1;
    if (own_line < column) std::from_chars(message.begin() + own_line + 5, message.end(), number);
    for (; number > 1 && !line.is_row && text.find('\n') < text.size() - 1; --number, ++line.number)
      text.remove_prefix(text.find('\n') + 1);
  }
  line.refuse(
      "not valid JSON: {} Each row must be one whole JSON object, and in JSON Lines one line; here is {}.",
      cause, quote(text.substr(0, text.find('\n'))));
}

// Python writes NaN and Infinity, which JSON lacks; pandas uses NaN for a missing value.
std::string with_nulls_for_non_numbers(std::string_view row) {
  std::string result;
  bool is_in_string = false;
  for (size_t at = 0; at < row.size();) {
    size_t length = is_in_string && row[at] == '\\' ? 2 : 1;
    std::string_view piece = row.substr(at, length);
    if (piece == "\"") is_in_string = !is_in_string;
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (is_in_string || !row.substr(at).starts_with(word)) continue;
      piece = "null";
      length = word.size();
    }
    result += piece;
    at += length;
  }
  return result;
}

simdjson::error_code parse_row(dom::parser& parser, std::string_view row, dom::element& value) {
  const simdjson::error_code error = parser.parse(row.data(), row.size(), false).get(value);
  if (error == simdjson::SUCCESS) return error;
  const std::string strict = with_nulls_for_non_numbers(row);
  const simdjson::error_code strict_error = parser.parse(strict).get(value);
  if (strict_error != simdjson::NUMBER_ERROR) return strict_error;
  // A whole number past 64 bits, such as a hash in a field of its own, is valid JSON that only the slower
  // parser reads. That writes it back as a real.
  try {
    return parser.parse(Json::parse(strict, "").dump()).get(value);
  } catch (const InputError&) {
    return strict_error;
  }
}

void encode_rows(RowBlock& block, const Encoding& encoding, TokenBatch& batch) {
  const size_t bytes = block.text.size();
  block.text.append(simdjson::SIMDJSON_PADDING, '\0');
  if (block.title_lines > 0)
    RowTally::count(batch.tally.left_out, "of the lines, as a title above a header", block.title_lines);
  dom::parser parser;
  if (parser.allocate(bytes, Json::kMaxDepth + 1) != simdjson::SUCCESS) throw std::bad_alloc();
  for (const RowBlock::Entry& entry : block.rows) {
    const std::string_view row(block.text.data() + entry.begin, entry.end - entry.begin);
    const FileLine line{block.path, entry.line, !block.has_lines};
    dom::element value;
    if (const auto error = parse_row(parser, row, value); error != simdjson::SUCCESS)
      refuse_syntax(with_nulls_for_non_numbers(row), error, line);
    dom::object fields;
    if (value.get(fields) != simdjson::SUCCESS)
      line.refuse("a row must be a JSON object such as {{\"text\": ...}}, not {}.", quote(row));
    Row(fields, line, encoding).append_to(batch);
  }
}

}  // namespace

void RowBlock::split_lines(int64_t first_line) {
  for (size_t begin = 0, end = 0; begin < text.size(); begin = end + 1, ++first_line) {
    end = std::min(text.find('\n', begin), text.size());
    if (std::string_view(text).substr(begin).starts_with(kByteOrderMark))
      begin += kByteOrderMark.size();  // joined files
    if (text.find_first_not_of(" \t", begin) < end) rows.push_back({begin, end, first_line});
  }
}

Chunk make_chunk(RowBlock block, int64_t file_offset, const Encoding& encoding) {
  return {file_offset, [block = std::move(block), encoding](TokenBatch& batch) mutable {
            encode_rows(block, encoding, batch);
          }};
}

}  // namespace strata::data
