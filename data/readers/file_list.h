#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "core/reporter.h"

namespace strata::data {

enum class DataUse : uint8_t { training, held_out };

// What the rest of a job says about which of a source's files are its data.
struct SourceContext {
  DataUse use = DataUse::training;
  std::vector<std::string> other_side;             // the job's sources for the other use
  std::vector<std::filesystem::path> own_folders;  // that Strata writes to, and so never reads as data
};

// The data files that a file, a folder or a glob names, sorted by path. No file is both trained on and held
// out, unless a source names nothing else. Reports what it skips, and refuses to find nothing.
std::vector<std::filesystem::path> list_data_files(const std::string& path, const SourceContext& context,
                                                   Reporter& reporter);

// Removes and returns the files of the splits that do not suit the use. Splits are known by the words that
// `datasets` knows in the names of files and folders, and count only where some file is left for training.
// Held-out data is the validation split, or else the test split.
std::vector<std::filesystem::path> remove_other_splits(std::vector<std::filesystem::path>& files,
                                                       DataUse use);

}  // namespace strata::data
