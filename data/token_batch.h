#pragma once

#include <cstdint>
#include <vector>

namespace strata {

inline constexpr int32_t kIgnoredLabel = -100;

// Tokenized documents on their way to the cache. Only a document of text may run on from one batch into the
// next: its ids then follow the last end.
struct TokenBatch {
  struct End {
    int64_t ids;     // the size of `ids` after this document
    int64_t labels;  // and of `labels`, which grows only for a document that has its own
    bool keep_whole;
  };

  std::vector<int32_t> ids;
  std::vector<int32_t> labels;
  std::vector<End> ends;

  // Packing does not split a document that is to be kept whole, unless it is longer than a sequence.
  void end_document(bool keep_whole) { ends.push_back({std::ssize(ids), std::ssize(labels), keep_whole}); }
};

}  // namespace strata
