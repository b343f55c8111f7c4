#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "core/reporter.h"

namespace strata {

// The data files that a file, a folder or a glob names, sorted by path. Reports what it skips, and refuses
// to find nothing.
std::vector<std::filesystem::path> list_data_files(const std::string& path, Reporter& reporter);

}  // namespace strata
