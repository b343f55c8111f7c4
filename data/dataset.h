#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "core/reporter.h"
#include "data/token_cache.h"
#include "data/tokenizer.h"

namespace strata {

struct DatasetSource {
  std::string path;                      // a file, a folder or a glob
  const Tokenizer* tokenizer = nullptr;  // null if there is none: only pre-tokenized rows can be read
  int64_t vocabulary_size = 0;           // the model's; a larger id is refused
  std::filesystem::path cache_folder;
  int threads = 1;
};

// As in Hugging Face: labels line up with input_ids, unshifted, and -100 means no loss.
struct Document {
  std::vector<int32_t> input_ids;
  std::vector<int32_t> labels;
};

struct DocumentSize {
  int64_t tokens = 0;
  int64_t targets = 0;
};

// Tokenized documents in file order, read on demand from the cache.
class Dataset {
 public:
  // Tokenizes the files unless the cache has them already.
  static Dataset open(const DatasetSource& source, Reporter& reporter);

  int64_t document_count() const;
  int64_t token_count() const;
  int64_t target_count() const;

  // A document may be larger than memory; `most_tokens` takes only its start.
  Document document(int64_t index, int64_t most_tokens = INT64_MAX) const;
  DocumentSize document_size(int64_t index) const;

  // Of the files' contents and the tokenizer.
  const std::string& fingerprint() const;

  // For reading part of a document.
  const TokenCache& cache() const { return *cache_; }

 private:
  std::shared_ptr<const TokenCache> cache_;
  std::string fingerprint_;
};

}  // namespace strata
