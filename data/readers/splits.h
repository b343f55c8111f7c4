#pragma once

// Downloaded and saved datasets keep all their splits in one folder.

#include <cstdint>
#include <filesystem>
#include <vector>

namespace strata::data {

enum class DataUse : uint8_t { training, held_out };

// Removes and returns the files of the splits that do not suit the use. Splits are known by the words that
// `datasets` knows in the names of files and folders, and count only where some file is left for training.
// Held-out data is the validation split, or else the test split.
std::vector<std::filesystem::path> remove_other_splits(std::vector<std::filesystem::path>& files,
                                                       DataUse use);

}  // namespace strata::data
