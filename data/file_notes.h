#pragma once

// What it takes a read of a whole data file to find out is kept as a note in the cache, for as long as the
// file stays as it is.

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "core/reporter.h"

namespace strata::data {

struct Examination {
  std::vector<std::filesystem::path> files;  // that it reads
  std::string purpose;                       // with all else that the finding depends on
  std::function<std::string()> find;
};

// The finding of each. Small sources get no notes. Processes that share the cache share out the work.
std::vector<std::string> examine(const std::vector<Examination>& examinations,
                                 const std::filesystem::path& cache_folder, Reporter& reporter);

}  // namespace strata::data
