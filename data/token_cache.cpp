#include "data/token_cache.h"

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "core/error.h"
#include "core/json.h"
#include "data/cache_folder.h"

namespace strata::data {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little);

constexpr int64_t kIdBytes = sizeof(int32_t);
constexpr int64_t kExtentBytes = sizeof(DocumentExtent);

// After the tokens, labels, extents and tally.
struct Footer {
  std::array<char, 8> magic = {'S', 'T', 'R', 'A', 'T', 'O', 'K', 'S'};
  int64_t version = TokenCache::kVersion;
  TokenCounts counts;
  int64_t tally_bytes = 0;
};

std::string to_text(const RowTally& tally) {
  Json::Array parts;
  for (const auto part : kTallies) {
    Json::Array pairs;
    for (const auto& [name, rows] : tally.*part) pairs.emplace_back(Json::Array{name, rows});
    parts.emplace_back(std::move(pairs));
  }
  return Json(std::move(parts)).dump();
}

RowTally to_tally(const Json& parts) {
  RowTally tally;
  for (size_t i = 0; i < std::size(kTallies); ++i) {
    for (const Json& pair : *parts.array()->at(i).array())
      (tally.*kTallies[i])[*pair.array()->front().string()] += *pair.array()->back().integer();
  }
  return tally;
}

// Turns batches into extents, and keeps the counts.
class Indexer {
 public:
  std::vector<DocumentExtent> add(const TokenBatch& batch) {
    std::vector<DocumentExtent> extents;
    int64_t label = 0;
    for (const TokenBatch::End& end : batch.ends) {
      const int64_t length = counts_.tokens + end.ids - document_start_;
      const bool has_labels = end.labels > label;
      STRATA_CHECK(length > 0 && (!has_labels || end.labels - label == length));
      int64_t targets = length - 1;
      int64_t first_target = 1;
      if (has_labels) {
        while (first_target < length && batch.labels[label + first_target] == kIgnoredLabel) ++first_target;
        targets -=
            std::count(batch.labels.begin() + label + 1, batch.labels.begin() + end.labels, kIgnoredLabel);
      }
      extents.push_back({document_start_, length, has_labels ? counts_.labels + label : -1, targets, end.kind,
                         static_cast<int32_t>(first_target)});
      if (targets > 0) count_length(extents.back(), counts_.documents + std::ssize(extents) - 1);
      counts_.texts += end.kind == DocumentKind::text ? 1 : 0;
      counts_.conversations += end.kind == DocumentKind::conversation ? 1 : 0;
      counts_.targets += targets;
      counts_.documents_without_targets += targets == 0 ? 1 : 0;
      document_start_ += length;
      label = end.labels;
    }
    add(batch.tally);
    counts_.documents += std::ssize(extents);
    counts_.tokens += std::ssize(batch.ids);
    counts_.labels += std::ssize(batch.labels);
    for (const auto* ids : {&batch.ids, &batch.labels}) {
      if (ids->empty()) continue;
      counts_.highest_id = std::max<int64_t>(counts_.highest_id, *std::max_element(ids->begin(), ids->end()));
    }
    return extents;
  }

  const TokenCounts& counts() const { return counts_; }
  const RowTally& tally() const { return tally_; }

 private:
  void count_length(const DocumentExtent& document, int64_t number) {
    counts_.longest = std::max(counts_.longest, document.length);
    if (document.first_label >= 0)
      counts_.longest_labelled = std::max(counts_.longest_labelled, document.length);
    if (document.kind != DocumentKind::conversation || document.length <= counts_.longest_conversation)
      return;
    counts_.longest_conversation = document.length;
    counts_.longest_conversation_at = number;
  }

  void add(const RowTally& tally) {
    for (const auto part : kTallies) {
      for (const auto& [name, number] : tally.*part) {
        if (part == &RowTally::first_remarked) {
          tally_.first_remarked.emplace(name, counts_.documents + number);
        } else {
          RowTally::count(tally_.*part, name, number);
        }
      }
    }
  }

  TokenCounts counts_;
  RowTally tally_;
  int64_t document_start_ = 0;
};

}  // namespace

std::optional<TokenCache> TokenCache::open(const fs::path& path) {
  std::optional<CacheFile> file = CacheFile::open(path);
  const int64_t footer_offset = file ? file->size() - static_cast<int64_t>(sizeof(Footer)) : -1;
  if (footer_offset < 0) return std::nullopt;
  Footer footer;
  std::string tally;
  try {
    file->read_at(footer_offset, &footer, sizeof footer);
    if (footer.magic != Footer().magic || footer.version != kVersion) return std::nullopt;
    tally.resize(footer.tally_bytes);
    file->read_at(footer_offset - footer.tally_bytes, tally.data(), footer.tally_bytes);
  } catch (const DamagedCacheError&) {
    return std::nullopt;
  }
  return TokenCache(*std::move(file), footer.counts, to_tally(Json::parse(tally, path.string())));
}

TokenCache::TokenCache(CacheFile file, const TokenCounts& counts, RowTally tally) : file_(std::move(file)) {
  counts_ = counts;
  tally_ = std::move(tally);
}

TokenCache TokenCache::build(const fs::path& path, const fs::path& chat_path,
                             const std::function<void(const Append&)>& produce) {
  remove_leftovers(path.parent_path(), path);
  CacheWriter tokens(path), labels(path), extents(path);
  Indexer indexer;
  produce([&](const TokenBatch& batch) {
    tokens.write(bytes_of<int32_t>(batch.ids));
    labels.write(bytes_of<int32_t>(batch.labels));
    extents.write(bytes_of<DocumentExtent>(indexer.add(batch)));
  });
  tokens.write(labels);
  tokens.write(extents);
  const std::string tally = to_text(indexer.tally());
  const Footer footer{.counts = indexer.counts(), .tally_bytes = std::ssize(tally)};
  tokens.write(tally);
  tokens.write(bytes_of<Footer>({&footer, 1}));
  return {tokens.commit(footer.counts.conversations > 0 ? chat_path : path), footer.counts, indexer.tally()};
}

void TokenCache::read_extents(int64_t first_document, std::span<DocumentExtent> into) const {
  STRATA_CHECK(first_document >= 0 && first_document + std::ssize(into) <= counts_.documents);
  file_.read_at((counts_.tokens + counts_.labels) * kIdBytes + first_document * kExtentBytes, into.data(),
                std::ssize(into) * kExtentBytes);
}

void TokenCache::read_ids(const DocumentExtent& document, int64_t from, std::span<int32_t> into) const {
  STRATA_CHECK(from >= 0 && from + std::ssize(into) <= document.length);
  file_.read_at((document.first_token + from) * kIdBytes, into.data(), std::ssize(into) * kIdBytes);
}

void TokenCache::read_labels(const DocumentExtent& document, int64_t from, std::span<int32_t> into) const {
  DocumentExtent labels = document;
  if (document.first_label >= 0) labels.first_token = counts_.tokens + document.first_label;
  read_ids(labels, from, into);
}

}  // namespace strata::data
