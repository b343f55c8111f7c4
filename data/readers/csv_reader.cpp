// Tables of text, quoted as spreadsheets quote them. The header decides the delimiter.

#include <algorithm>

#include "core/text.h"
#include "data/readers/csv_header.h"
#include "data/readers/json_text.h"
#include "data/readers/row_forms.h"
#include "data/readers/rows.h"
#include "data/readers/text_stream.h"

namespace strata::data {
namespace {

class CsvReader final : public Reader {
 public:
  CsvReader(const std::filesystem::path& path, const Encoding& encoding, char delimiter)
      : stream_(path, *encoding.rows), encoding_(encoding), delimiter_(delimiter) {}

  std::optional<Chunk> next() override {
    if (stream_.is_exhausted() && stream_.window().empty()) return std::nullopt;
    if (std::ssize(stream_.window()) > kMaxChunkBytes) {
      stream_.line().refuse("the row is longer than {}, which is the limit. A closing quote may be missing.",
                            format_bytes(kMaxChunkBytes));
    }
    stream_.extend();
    RowBlock block{stream_.line().path};
    FileLine line = stream_.line();
    std::string_view rest = stream_.window();
    if (header_.empty()) pass_title(rest, line, block);
    while (!rest.empty()) {
      if (header_.empty()) delimiter_ = choose_delimiter(rest, delimiter_, *encoding_.rows);
      const CsvRecord record = read_csv_record(rest, delimiter_, stream_.is_exhausted(), is_spaced_);
      if (record.status == CsvRecord::Status::needs_more) break;
      check_quotes(record, line);
      const std::string_view written = rest.substr(0, record.bytes);
      check_utf8(written, line);
      if (!record.is_blank()) check_one_row(written, line);
      const bool is_hint = header_.empty() && written.starts_with("sep=") && written.size() <= 6;  // Excel's
      if (!record.is_blank() && !is_hint)
        header_.empty() ? read_header(record, written, line) : add_row(record, line, block);
      line.number += std::ranges::count(written, '\n');
      rest.remove_prefix(record.bytes);
    }
    stream_.take(stream_.window().size() - rest.size());
    return make_chunk(std::move(block), stream_.file_offset(), encoding_);
  }

 private:
  void pass_title(std::string_view& text, FileLine& line, RowBlock& block) const {
    const std::optional<CsvHeader> header = find_header(text, *encoding_.rows);
    if (!header) return;
    check_utf8(text.substr(0, header->offset), line);
    line.number += std::ranges::count(text.substr(0, header->offset), '\n');
    text.remove_prefix(header->offset);
    block.title_lines = header->title_lines;
  }

  // Many programs write tab-separated files with no quoting at all, and then a quote is only a character.
  void check_one_row(std::string_view written, const FileLine& line) const {
    if (delimiter_ != '\t' && delimiter_ != '|') return;
    int64_t lines = 0;
    for (size_t begin = 0, end = 0; begin < written.size(); begin = end + 1) {
      end = std::min(written.find('\n', begin), written.size());
      if (end == begin) continue;
      if (std::ranges::count(written.substr(begin, end - begin), delimiter_) + 1 != std::ssize(header_))
        return;
      ++lines;
    }
    if (lines < 2) return;
    line.refuse(
        "a quote opens here and closes on line {}, yet each line has the header's {}, so this may be one row "
        "or {}. If they are rows, put each cell that has a quote in quotes, and write its own as \"\". If it "
        "is one, save the table with commas, or as JSON Lines.",
        line.number + std::ranges::count(written.substr(0, written.size() - 1), '\n'),
        count_of(std::ssize(header_), "cell"), lines);
  }

  static void check_quotes(const CsvRecord& record, const FileLine& line) {
    if (record.status == CsvRecord::Status::too_wide)
      line.refuse("the row has more than {} cells, which is the limit.", kMaxCsvColumns);
    if (record.status == CsvRecord::Status::whole) return;
    line.refuse(
        "a cell of this row starts with a quote {}. Put the whole cell in quotes, and write each \" in it as "
        "\"\".",
        record.status == CsvRecord::Status::open_quote ? "that is never closed"
                                                       : "and goes on after the closing one");
  }

  void read_header(const CsvRecord& record, std::string_view written, const FileLine& line) {
    if (std::ranges::all_of(record.cells, [&](const std::string& name) {
          return column_meant(name, *encoding_.rows).empty();
        })) {
      line.refuse(
          "the first line must name the columns, and {} has none of {}. Name yours, as in data.columns: "
          "{{prompt: NAME, completion: NAME}} for questions and answers, or {{text: NAME}}.",
          quote(written.substr(0, written.find('\n'))), kRowForms);
    }
    for (const std::string& name : record.cells) {
      const std::string_view meant = column_meant(name, *encoding_.rows);
      Column& column = header_.emplace_back();
      append_json_string(name.empty() ? fmt::format("column {}", header_.size()) : name, column.key);
      column.holds_numbers = meant == "input_ids" || meant == "labels" || meant == "attention_mask";
    }
    is_spaced_ = std::ranges::all_of(std::span(record.cells).subspan(1),
                                     [](const std::string& name) { return name.starts_with(' '); });
    names_ = read_csv_record(written, delimiter_, true, is_spaced_).cells;
  }

  void add_row(const CsvRecord& record, const FileLine& line, RowBlock& block) const {
    const std::vector<std::string>& cells = record.cells;
    if (cells.size() != header_.size()) {
      line.refuse("the row has {} and the header {}. Put quotes around a cell that holds {} or a line break.",
                  count_of(std::ssize(cells), "cell"), header_.size(), quote({&delimiter_, 1}));
    }
    if (cells == names_) line.refuse("the header is repeated, as when files are joined. Remove this line.");
    std::string& text = block.text;
    const size_t begin = text.size();
    for (size_t i = 0; i < cells.size(); ++i) {
      text.append(i == 0 ? "{" : ",").append(header_[i].key) += ':';
      const bool is_list =
          cells[i].starts_with('[') && cells[i].find_first_not_of("0123456789[], .-") == std::string::npos;
      if (header_[i].holds_numbers && (is_list || cells[i].empty())) {
        text += cells[i].empty() ? "null" : cells[i];
      } else {
        append_json_string(cells[i], text);
      }
    }
    text += '}';
    block.rows.push_back({begin, text.size(), line.number});
  }

  struct Column {
    std::string key;  // as JSON
    bool holds_numbers;
  };

  TextStream stream_;
  Encoding encoding_;
  char delimiter_;
  bool is_spaced_ = false;
  std::vector<Column> header_;
  std::vector<std::string> names_;
};

}  // namespace

std::unique_ptr<Reader> open_csv(const std::filesystem::path& path, const Encoding& encoding) {
  return std::make_unique<CsvReader>(path, encoding, ',');
}

std::unique_ptr<Reader> open_tsv(const std::filesystem::path& path, const Encoding& encoding) {
  return std::make_unique<CsvReader>(path, encoding, '\t');
}

}  // namespace strata::data
