#include "core/hash.h"

#include <fmt/core.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <vector>

#include "core/parallel_for.h"

namespace strata {

uint64_t quick_hash(std::string_view bytes) {
  return XXH3_64bits(bytes.data(), bytes.size());
}

std::string digest(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

std::string digest_file(const File& file, int64_t bytes, int threads,
                        const std::function<void(int64_t)>& on_progress) {
  constexpr int64_t kBlockBytes = int64_t{1} << 20;
  constexpr int64_t kRoundBytes = 256 * kBlockBytes;
  std::string result = digest(std::to_string(bytes));
  for (int64_t start = 0; start < bytes; start += kRoundBytes) {
    const int64_t end = std::min(bytes, start + kRoundBytes);
    const int64_t blocks = (end - start + kBlockBytes - 1) / kBlockBytes;
    std::vector<std::string> digests(blocks);
    parallel_for(blocks, threads, [&](int64_t block) {
      const int64_t offset = start + block * kBlockBytes;
      thread_local std::string buffer;
      buffer.resize(std::min(kBlockBytes, end - offset));
      file.read_at(offset, buffer.data(), std::ssize(buffer));
      digests[block] = digest(buffer);
    });
    for (const std::string& block : digests) result += block;
    result = digest(result);
    on_progress(end);
  }
  return result;
}

}  // namespace strata
