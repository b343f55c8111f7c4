#pragma once

// The file that holds a tokenized dataset. docs/data.md has its layout.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>

#include "core/file.h"
#include "core/reporter.h"
#include "data/token_batch.h"

namespace strata {

struct TokenCounts {
  int64_t documents = 0;
  int64_t tokens = 0;
  int64_t labels = 0;   // stored ones: most documents are their own labels
  int64_t targets = 0;  // labels that count, which leaves out each document's first
  int64_t documents_without_targets = 0;
  int64_t highest_id = -1;  // among tokens and labels
};

// Where a document lies among all the tokens and stored labels.
struct DocumentExtent {
  int64_t first_token;
  int64_t length;
  int64_t first_label;  // -1 if it is its own labels
  int64_t keep_whole;   // 0 or 1
};

// Reads go to the file, so they take no memory and are safe from several threads at once.
class TokenCache {
 public:
  static constexpr int kVersion = 1;  // raise it when the layout changes, or what a reader makes of a file

  using Append = std::function<void(const TokenBatch&)>;

  // Nothing if the file is missing, of another version, truncated or damaged.
  static std::optional<TokenCache> open(const std::filesystem::path& path, int threads, Reporter& reporter);

  // Stores the batches that `produce` appends. The file gets its name only once it is complete.
  static TokenCache build(const std::filesystem::path& path, int threads,
                          const std::function<void(const Append&)>& produce);

  const TokenCounts& counts() const { return counts_; }

  void read_extents(int64_t first_document, std::span<DocumentExtent> into) const;
  void read_ids(const DocumentExtent& document, int64_t from, std::span<int32_t> into) const;
  void read_labels(const DocumentExtent& document, int64_t from, std::span<int32_t> into) const;

 private:
  TokenCache(File file, const TokenCounts& counts) : file_(std::move(file)), counts_(counts) {}

  File file_;
  TokenCounts counts_;
};

// Held while a cache file is built, so that other jobs wait for it instead of repeating the work. The result
// is right without it too, as on a file system that has no locks.
class CacheLock {
 public:
  CacheLock(const std::filesystem::path& cache_file, Reporter& reporter);

 private:
  File file_;
};

}  // namespace strata
