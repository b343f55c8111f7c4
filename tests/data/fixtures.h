#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "data/dataset.h"
#include "tests/support.h"

namespace strata {

using Ids = std::vector<int32_t>;
using Texts = std::vector<std::string>;

// Made by make_tokenizers.py.
inline std::filesystem::path tokenizer_fixture(const std::string& name) {
  return "tests/data/tokenizers/" + name + ".json";
}

inline std::string repeat(std::string_view text, int64_t times) {
  std::string result;
  for (int64_t i = 0; i < times; ++i) result += text;
  return result;
}

inline Document document_of(const Dataset& dataset, int64_t index) {
  const DocumentExtent extent = dataset.store().extent(index);
  Document document{Ids(extent.length), Ids(extent.length)};
  dataset.store().read_ids(extent, 0, document.input_ids);
  dataset.store().read_labels(extent, 0, document.labels);
  return document;
}

// Opens datasets that a test writes into a temporary folder.
struct DataFolder : TemporaryFolder {
  Dataset open(const std::string& name) {
    return Dataset::open({path() / name, tokenizer.get(), vocabulary_size, cache.path(), threads, rows, chat,
                          token_bytes, context, cache_limit_bytes},
                         reporter);
  }

  Dataset open(const std::string& name, std::string_view contents) {
    write(name, contents);
    return open(name);
  }

  testing::AssertionResult refuses(const std::string& name, std::string_view contents, Phrases parts) {
    return refused([&] { open(name, contents); }, parts);
  }

  std::unique_ptr<Tokenizer> tokenizer = make_bytes_tokenizer();
  int64_t vocabulary_size = 1000;
  int threads = 2;
  RowOptions rows;
  std::optional<ChatOptions> chat = ChatOptions();
  int token_bytes = 0;
  SourceContext context;
  int64_t cache_limit_bytes = kDefaultCacheBytes;
  TemporaryFolder cache;
  RecordingReporter reporter;
};

}  // namespace strata
