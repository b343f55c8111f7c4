#pragma once

// The records of a table of text, and which of them is its header.

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/row_options.h"

namespace strata::data {

inline constexpr size_t kMaxCsvColumns = 4096;

struct CsvRecord {
  enum class Status : uint8_t { whole, needs_more, open_quote, stray_quote, too_wide };

  Status status = Status::whole;
  std::vector<std::string> cells;
  size_t bytes = 0;  // with its line end

  bool is_blank() const {
    return std::ranges::all_of(
        cells, [](const std::string& cell) { return cell.find_first_not_of(" \t") == std::string::npos; });
  }
};

// `is_final` says that no more text follows, and `is_spaced` that a space after a delimiter belongs to it.
CsvRecord read_csv_record(std::string_view text, char delimiter, bool is_final, bool is_spaced = false);

// The delimiter at which the line falls into the most names that Strata reads, or else the most cells.
char choose_delimiter(std::string_view line, char preferred, const RowOptions& options);

struct CsvHeader {
  size_t offset;
  int64_t title_lines;  // above it, and not blank
};

// The first line that names all the fields of some form of row, if only a short title comes before it.
std::optional<CsvHeader> find_header(std::string_view text, const RowOptions& options);

// Whether a file that is not named like a table is one, such as Excel's "Unicode Text", which is UTF-16.
bool starts_with_table(std::string_view text, const RowOptions& options, bool is_utf16);

}  // namespace strata::data
