#include "data/readers/csv_header.h"

#include "data/readers/row_forms.h"
#include "data/readers/unused_fields.h"

namespace strata::data {
namespace {

constexpr int64_t kMostTitleLines = 20;

std::string_view first_line(std::string_view text) {
  return text.substr(0, text.find_first_of("\r\n"));
}

std::string_view past_first_line(std::string_view text) {
  text.remove_prefix(first_line(text).size());
  return text.substr(text.starts_with("\r\n") ? 2 : std::min<size_t>(text.size(), 1));
}

int64_t count_known(const CsvRecord& header, const RowOptions& options) {
  return std::ranges::count_if(header.cells,
                               [&](const std::string& name) { return !column_meant(name, options).empty(); });
}

int64_t count_filled(const CsvRecord& record) {
  return std::ranges::count_if(record.cells, [](const std::string& cell) { return !cell.empty(); });
}

}  // namespace

CsvRecord read_csv_record(std::string_view text, char delimiter, bool is_final, bool is_spaced) {
  using Status = CsvRecord::Status;
  CsvRecord record;
  for (size_t at = 0; record.cells.size() < kMaxCsvColumns; ++at) {
    std::string& cell = record.cells.emplace_back();
    const auto ends_cell = [&] { return at == text.size() || text[at] == delimiter || text[at] == '\n'; };
    if (const size_t first = text.find_first_not_of(' ', at);
        first != std::string::npos && text[first] == '"') {
      for (at = first; at < text.size() && text[at] == '"';) {
        const size_t close = text.find('"', at + 1);
        if (close == std::string::npos) return {is_final ? Status::open_quote : Status::needs_more};
        cell.append(at > first ? "\"" : "").append(text.substr(at + 1, close - at - 1));
        at = close + 1;
      }
      at = std::min(text.size(), text.find_first_not_of(' ', at));
      if (!ends_cell()) return {Status::stray_quote};
    } else {
      const size_t begin = is_spaced && at > 0 && text.substr(at).starts_with(' ') ? ++at : at;
      while (!ends_cell()) ++at;
      cell = text.substr(begin, at - begin);
    }
    if (at == text.size() && !is_final) return {Status::needs_more};
    record.bytes = std::min(at + 1, text.size());
    if (at == text.size() || text[at] == '\n') return record;
  }
  return {Status::too_wide};
}

char choose_delimiter(std::string_view line, char preferred, const RowOptions& options) {
  const auto merit = [&](char delimiter) {
    const CsvRecord record = read_csv_record(first_line(line), delimiter, true);
    return std::pair(count_known(record, options), record.cells.size());
  };
  for (const char other : {',', ';', '\t', '|'}) {
    if (merit(other) > merit(preferred)) preferred = other;
  }
  return preferred;
}

std::optional<CsvHeader> find_header(std::string_view text, const RowOptions& options) {
  std::vector<std::string_view> above;
  for (std::string_view rest = text; !rest.empty() && std::ssize(above) <= kMostTitleLines;
       rest = past_first_line(rest)) {
    const std::string_view line = first_line(rest);
    const bool is_hint = line.starts_with("sep=") && line.size() <= 5;  // Excel's
    if (is_hint || line.find_first_not_of(" \t,;|") == std::string_view::npos) continue;
    const char delimiter = choose_delimiter(line, ',', options);
    const CsvRecord header = read_csv_record(line, delimiter, true);
    // A cell of a row may happen to be a name such as "text", so one name counts only under narrower lines.
    const auto is_title = [&](std::string_view title) {
      return count_filled(read_csv_record(title, delimiter, true)) <
             std::max<int64_t>(count_filled(header), 2);
    };
    if (names_a_form(header.cells, options) &&
        (count_known(header, options) > 1 || std::ranges::all_of(above, is_title)))
      return CsvHeader{text.size() - rest.size(), std::ssize(above)};
    above.push_back(line);
  }
  return std::nullopt;
}

bool starts_with_table(std::string_view text, const RowOptions& options, bool is_utf16) {
  const std::optional<CsvHeader> found = find_header(text, options);
  text.remove_prefix(found ? found->offset : 0);
  const std::string_view line = first_line(text);
  const char delimiter = found ? choose_delimiter(line, ',', options) : '\t';
  const CsvRecord header = read_csv_record(line, delimiter, true);
  const bool is_regular =
      header.cells.size() > 1 &&
      read_csv_record(past_first_line(text), delimiter, true).cells.size() == header.cells.size();
  if (!found) {  // its reader will say which names it lacks
    return is_regular &&
           (is_utf16 || !options.columns.empty() || std::ranges::any_of(header.cells, is_named_like_content));
  }
  const bool is_named = std::ranges::any_of(header.cells, [&](const std::string& cell) {
    return std::ranges::any_of(options.columns,
                               [&](const auto& names) { return is_same_name(cell, names.second); });
  });
  if (is_named) return header.cells.size() > 1 || found->title_lines == 0;
  // Prose has commas too, and may have a word such as "text" between two.
  if (delimiter == '\t') return is_regular;
  return is_regular && found->title_lines == 0 &&
         (count_known(header, options) > 1 || line.find(' ') == std::string_view::npos);
}

}  // namespace strata::data
