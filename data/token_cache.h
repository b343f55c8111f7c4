#pragma once

// The file that holds a tokenized dataset. docs/data.md has its layout.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>

#include "data/cache_file.h"
#include "data/token_store.h"

namespace strata::data {

class TokenCache final : public TokenStore {
 public:
  static constexpr int kVersion = 7;  // raise it when the layout changes, or what a reader makes of a file

  using Append = std::function<void(const TokenBatch&)>;

  // Nothing if the file is missing, of another version, or found damaged by CacheFile::open.
  static std::optional<TokenCache> open(const std::filesystem::path& path);

  // Stores the batches that `produce` appends, in files beside `path`. Only once the result is complete does
  // it get a name: `path`, or `chat_path` if it holds conversations.
  static TokenCache build(const std::filesystem::path& path, const std::filesystem::path& chat_path,
                          const std::function<void(const Append&)>& produce);

  const std::filesystem::path& path() const { return file_.path(); }

  void read_extents(int64_t first_document, std::span<DocumentExtent> into) const override;
  void read_ids(const DocumentExtent& document, int64_t from, std::span<int32_t> into) const override;
  void read_labels(const DocumentExtent& document, int64_t from, std::span<int32_t> into) const override;

 private:
  TokenCache(CacheFile file, const TokenCounts& counts, RowTally tally);

  CacheFile file_;
};

}  // namespace strata::data
