#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "data/token_batch.h"

namespace strata::data {

struct TokenCounts {
  int64_t documents = 0;
  int64_t tokens = 0;
  int64_t labels = 0;   // stored ones: most documents are their own labels
  int64_t targets = 0;  // labels that count, which leaves out each document's first
  int64_t documents_without_targets = 0;
  int64_t highest_id = -1;  // among tokens and labels
  int64_t texts = 0;        // documents of that kind
  int64_t conversations = 0;

  // Among the documents that have targets.
  int64_t longest = 0;
  int64_t longest_labelled = 0;
  int64_t longest_conversation = 0;
  int64_t longest_conversation_at = 0;  // the first such
};

// Where a document lies among all the tokens and stored labels.
struct DocumentExtent {
  int64_t first_token;
  int64_t length;
  int64_t first_label;  // -1 if it is its own labels
  int64_t targets;
  DocumentKind kind;
  int32_t first_target;  // the position of the first label that counts, if any does
};

// Tokenized documents. Reads go to files, so they take no memory and are safe from several threads at once.
class TokenStore {
 public:
  // For the indexes that are made of it.
  struct Origin {
    std::string identity;  // differs where the documents do
    std::filesystem::path cache_folder;
    int64_t cache_limit_bytes = INT64_MAX;
    int threads = 1;
  };

  virtual ~TokenStore() = default;

  const Origin& origin() const { return origin_; }
  void set_origin(Origin origin) { origin_ = std::move(origin); }

  const TokenCounts& counts() const { return counts_; }
  const RowTally& tally() const { return tally_; }

  virtual void read_extents(int64_t first_document, std::span<DocumentExtent> into) const = 0;
  // `document` may also be a run of several.
  virtual void read_ids(const DocumentExtent& document, int64_t from, std::span<int32_t> into) const = 0;
  virtual void read_labels(const DocumentExtent& document, int64_t from, std::span<int32_t> into) const = 0;

  DocumentExtent extent(int64_t document) const {
    DocumentExtent result{};
    read_extents(document, {&result, 1});
    return result;
  }

 protected:
  TokenCounts counts_;
  RowTally tally_;
  Origin origin_;
};

// Reads extents a block at a time, for a walk in rising order.
class ExtentCursor {
 public:
  explicit ExtentCursor(const TokenStore& store) : store_(store) {}

  const DocumentExtent& at(int64_t document) {
    if (document >= end_) {
      first_ = document;
      end_ = std::min(document + kBlock, store_.counts().documents);
      store_.read_extents(first_, std::span(block_).first(end_ - first_));
    }
    return block_[document - first_];
  }

 private:
  static constexpr int64_t kBlock = 256;

  const TokenStore& store_;
  DocumentExtent block_[kBlock]{};
  int64_t first_ = 0;
  int64_t end_ = 0;
};

}  // namespace strata::data
