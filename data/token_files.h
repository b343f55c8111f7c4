#pragma once

#include <string>
#include <vector>

#include "core/reporter.h"
#include "data/token_file.h"
#include "data/token_store.h"

namespace strata::data {

// Binary token files, read where they lie.
class TokenFiles final : public TokenStore {
 public:
  // Checks every id and hashes the contents. For a large file, a note in `cache_folder` spares later jobs
  // that.
  TokenFiles(std::vector<TokenFile> files, int64_t vocabulary_size, const std::filesystem::path& cache_folder,
             int threads, Reporter& reporter);

  const std::string& fingerprint() const { return fingerprint_; }

  void read_extents(int64_t first_document, std::span<DocumentExtent> into) const override;
  void read_ids(const DocumentExtent& document, int64_t from, std::span<int32_t> into) const override;
  void read_labels(const DocumentExtent& document, int64_t from, std::span<int32_t> into) const override;

 private:
  std::vector<TokenFile> files_;
  std::vector<int64_t> first_documents_;  // of each file
  std::vector<int64_t> first_tokens_;
  std::string fingerprint_;
};

}  // namespace strata::data
