#pragma once

// The file that holds a tokenized dataset. docs/data.md has its layout.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>

#include "core/file.h"
#include "core/reporter.h"
#include "data/token_store.h"

namespace strata::data {

class TokenCache final : public TokenStore {
 public:
  static constexpr int kVersion = 6;  // raise it when the layout changes, or what a reader makes of a file

  using Append = std::function<void(const TokenBatch&)>;

  // Nothing if the file is missing, of another version, truncated or damaged.
  static std::optional<TokenCache> open(const std::filesystem::path& path, int threads, Reporter& reporter);

  // Stores the batches that `produce` appends, in files beside `path`. Only once the result is complete does
  // it get a name: `path`, or `chat_path` if it holds conversations.
  static TokenCache build(const std::filesystem::path& path, const std::filesystem::path& chat_path,
                          int threads, const std::function<void(const Append&)>& produce);

  void read_extents(int64_t first_document, std::span<DocumentExtent> into) const override;
  void read_ids(const DocumentExtent& document, int64_t from, std::span<int32_t> into) const override;
  void read_labels(const DocumentExtent& document, int64_t from, std::span<int32_t> into) const override;

 private:
  TokenCache(File file, const TokenCounts& counts, RowTally tally);

  File file_;
};

// Held while a cache file is built, so that other jobs wait for it instead of repeating the work. The result
// is right without it too, as on a file system that has no locks.
class CacheLock {
 public:
  CacheLock(const std::filesystem::path& cache_file, Reporter& reporter);
  CacheLock(const CacheLock&) = delete;
  CacheLock& operator=(const CacheLock&) = delete;
  ~CacheLock();

 private:
  File file_;
};

}  // namespace strata::data
