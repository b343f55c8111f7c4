#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "core/error.h"
#include "core/reporter.h"
#include "core/row_options.h"
#include "data/cache_folder.h"
#include "data/chat/chat_template.h"
#include "data/readers/file_list.h"
#include "data/token_store.h"
#include "data/tokenizer.h"

namespace strata::data {

// The rows are conversations, and there is nothing to render them with.
class NeedsChatTemplate : public InputError {
 public:
  using InputError::InputError;
};

struct DatasetSource {
  std::string path;                      // a file, a folder or a glob
  const Tokenizer* tokenizer = nullptr;  // null if there is none: only pre-tokenized rows can be read
  int64_t vocabulary_size = 0;           // the model's; a larger id is refused
  std::filesystem::path cache_folder;
  int threads = 1;
  RowOptions rows;
  std::optional<ChatOptions> chat = ChatOptions();  // nothing: do without the tokenizer's chat template
  int token_bytes = 0;                              // of an id in a bare .bin file; 0: not stated
  SourceContext context;
  int64_t cache_limit_bytes = kDefaultCacheBytes;
};

// As in Hugging Face: labels line up with input_ids, unshifted, and -100 means no loss.
struct Document {
  std::vector<int32_t> input_ids;
  std::vector<int32_t> labels;
};

// Tokenized documents in file order, read on demand from the cache or from binary token files.
class Dataset {
 public:
  // Tokenizes the files unless the cache has them already.
  static Dataset open(const DatasetSource& source, Reporter& reporter);

  int64_t document_count() const { return store_->counts().documents; }
  int64_t token_count() const { return store_->counts().tokens; }

  // Of all that decides the tokens: the files' contents, the tokenizer, the options and the chat template.
  const std::string& fingerprint() const { return fingerprint_; }

  // For each of its prepared files that names one, the template that rendered the conversations.
  const std::vector<TemplateSource>& prepared_templates() const { return prepared_templates_; }

  const TokenStore& store() const { return *store_; }

 private:
  std::shared_ptr<const TokenStore> store_;
  std::string fingerprint_;
  std::vector<TemplateSource> prepared_templates_;
};

}  // namespace strata::data
