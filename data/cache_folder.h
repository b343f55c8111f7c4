#pragma once

// Keeps the folder of tokenized data from growing for ever. A job holds a shared lock on each file that it
// uses, and those are never removed. Where locks do not work, an open file stays readable without its name.

#include <cstdint>
#include <filesystem>

#include "core/file.h"

namespace strata::data {

inline constexpr int64_t kDefaultCacheBytes = int64_t{100} << 30;

// For as long as the file is open. It also records the time of this use.
void mark_in_use(const File& file);

// Returns whether it removed the file.
bool remove_unless_in_use(const std::filesystem::path& path);

// The partial files and locks that killed jobs left. `locked` is a cache file whose lock the caller holds.
void remove_leftovers(const std::filesystem::path& folder, const std::filesystem::path& locked = {});

// Makes room after `newest` was written. Removes the same data as it was tokenized on other days, and then
// the files that were used longest ago, until at most `limit_bytes` are left.
void trim_cache(const std::filesystem::path& newest, int64_t limit_bytes);

}  // namespace strata::data
