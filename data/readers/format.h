#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

#include "core/file.h"
#include "core/reporter.h"
#include "data/readers/reader.h"

namespace strata::data {

struct Format {
  std::string_view name;
  std::unique_ptr<Reader> (*open)(const std::filesystem::path&, const Encoding&);  // null: read in place
};

// By the file's first bytes and its name. A format that Strata does not read is refused by name.
Format detect_format(const File& file, const RowOptions& options, Reporter& reporter);

// Whether a file found in a folder is meant as data, going by its name.
bool has_data_name(const std::filesystem::path& path);

}  // namespace strata::data
