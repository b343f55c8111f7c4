#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "core/file.h"

namespace strata {

// For hash tables.
uint64_t quick_hash(std::string_view bytes);

// 128 bits of XXH3, as 32 hexadecimal digits.
inline constexpr size_t kDigestLength = 32;
std::string digest(std::string_view bytes);

// A digest of the first `bytes` of a file, the same for any number of threads. `on_progress` gets the bytes
// done so far, on the calling thread.
std::string digest_file(const File& file, int64_t bytes, int threads,
                        const std::function<void(int64_t)>& on_progress);

}  // namespace strata
