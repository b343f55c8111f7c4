#pragma once

// Every format that has rows hands them over as JSON objects, so that a row means the same in each.

#include <filesystem>
#include <string>
#include <vector>

#include "data/readers/reader.h"

namespace strata::data {

struct RowBlock {
  struct Entry {
    size_t begin;
    size_t end;
    int64_t line;
  };

  std::filesystem::path path;
  std::string text;
  std::vector<Entry> rows;
  bool has_lines = true;    // false: `line` counts rows
  int64_t title_lines = 0;  // that were passed over, above a header

  // Makes a row of each line of the text that is not blank.
  void split_lines(int64_t first_line);
};

Chunk make_chunk(RowBlock block, int64_t file_offset, const Encoding& encoding);

}  // namespace strata::data
