#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <vector>

#include "core/reporter.h"
#include "data/readers/format.h"

namespace strata::data {

struct DataFile {
  std::filesystem::path path;
  Format format;
  int64_t bytes;
  std::filesystem::file_time_type modified;
};

// Encodes the files on `threads` threads, each of which holds one chunk at a time. `append` gets the batches
// one at a time in file order, and the error thrown is the first in file order.
void tokenize_files(const std::vector<DataFile>& files, const Encoding& encoding, int threads,
                    Reporter& reporter, const std::function<void(const TokenBatch&)>& append);

}  // namespace strata::data
