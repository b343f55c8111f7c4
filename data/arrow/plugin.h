#pragma once

// What the Arrow plug-in offers.

#include <cstdint>
#include <string>

namespace strata::data {

class TableRows {
 public:
  virtual ~TableRows() = default;

  // Appends the next row as a JSON object; false after the last. Throws a std::exception, also for a row
  // longer than `most_bytes`.
  virtual bool append_row(std::string& text, int64_t most_bytes) = 0;

  virtual int64_t expected_rows() const = 0;  // 0 if the file does not say
};

// The type of `strata_open_table`. It reads nothing yet, and the caller owns the result.
using OpenTable = TableRows*(const char* path);

}  // namespace strata::data
