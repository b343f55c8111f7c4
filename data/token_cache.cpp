#include "data/token_cache.h"

#include <sys/file.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <vector>

#include "core/error.h"
#include "core/hash.h"
#include "core/json.h"
#include "data/cache_folder.h"

namespace strata::data {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little);

constexpr int64_t kIdBytes = sizeof(int32_t);
constexpr int64_t kExtentBytes = sizeof(DocumentExtent);
constexpr std::string_view kPartial = ".partial";

// After the tokens, labels, extents and tally; only the checksum follows it.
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

// A file that loses its name at the end of the scope. It stays readable whatever happens to the name.
class PartialFile {
 public:
  explicit PartialFile(const fs::path& cache_file)
      : writer_(File::create(fmt::format("{}.{}{}", cache_file.string(), random_name(), kPartial))),
        reader_(File::open(writer_.path())) {
    mark_in_use(reader_);
  }
  PartialFile(const PartialFile&) = delete;
  PartialFile& operator=(const PartialFile&) = delete;
  ~PartialFile() { drop_name(); }

  void drop_name() {
    std::error_code ignored;
    fs::remove(writer_.path(), ignored);
  }

  template <typename T>
  void append(const std::vector<T>& values) {
    writer_.write(values.data(), static_cast<int64_t>(values.size() * sizeof(T)));
  }

  void append(const PartialFile& other) { copy_bytes(other.reader_, other.reader_.size(), writer_); }

  // Adds the footer and the checksum, gives the file its name, and returns it for reading.
  File commit(const Footer& footer, const fs::path& path, int threads) {
    writer_.write(&footer, sizeof footer);
    writer_.write(digest_file(reader_, reader_.size(), threads, [](int64_t /*done*/) {}));
    writer_.sync();
    std::error_code error;
    fs::rename(writer_.path(), path, error);
    // Where locks do not reach across machines, another job may have swept the file away to write its own.
    if (error && error != std::errc::no_such_file_or_directory) {
      throw Error("{}: cannot write: {}.", path.string(), error.message());
    }
    return std::move(reader_);
  }

 private:
  File writer_;
  File reader_;
};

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

File create_lock_file(const fs::path& cache_file) {
  std::error_code error;
  if (cache_file.has_parent_path()) fs::create_directories(cache_file.parent_path(), error);
  try {
    if (error)
      throw Error("{}: cannot make the folder: {}.", cache_file.parent_path().string(), error.message());
    return File::append_to(cache_file.string() + ".lock");
  } catch (const Error& problem) {
    throw InputError("{} Tokenized data is cached there; set STRATA_CACHE to a folder that can be written.",
                     problem.what());
  }
}

}  // namespace

std::optional<TokenCache> TokenCache::open(const fs::path& path, int threads, Reporter& reporter) {
  if (!path_exists(path)) return std::nullopt;
  File file = File::open(path);
  mark_in_use(file);
  const int64_t checked_bytes = file.size() - static_cast<int64_t>(kDigestLength);
  const int64_t footer_offset = checked_bytes - static_cast<int64_t>(sizeof(Footer));
  if (footer_offset < 0) return std::nullopt;
  Footer footer;
  file.read_at(footer_offset, &footer, sizeof footer);
  if (footer.magic != Footer().magic || footer.version != kVersion) return std::nullopt;
  const std::string checksum = file.read_at(checked_bytes, kDigestLength);
  constexpr int64_t kQuietBytes = int64_t{256} << 20;
  const auto on_progress = [&](int64_t done) {
    if (checked_bytes > kQuietBytes) reporter.progress("checking cached tokens", done, checked_bytes);
  };
  if (digest_file(file, checked_bytes, threads, on_progress) != checksum) return std::nullopt;
  const std::string tally = file.read_at(footer_offset - footer.tally_bytes, footer.tally_bytes);
  return TokenCache(std::move(file), footer.counts, to_tally(Json::parse(tally, path.string())));
}

TokenCache::TokenCache(File file, const TokenCounts& counts, RowTally tally) : file_(std::move(file)) {
  counts_ = counts;
  tally_ = std::move(tally);
}

TokenCache TokenCache::build(const fs::path& path, const fs::path& chat_path, int threads,
                             const std::function<void(const Append&)>& produce) {
  remove_leftovers(path.parent_path(), path);
  PartialFile tokens(path), labels(path), extents(path);
  labels.drop_name();
  extents.drop_name();
  Indexer indexer;
  produce([&](const TokenBatch& batch) {
    tokens.append(batch.ids);
    labels.append(batch.labels);
    extents.append(indexer.add(batch));
  });
  tokens.append(labels);
  tokens.append(extents);
  const std::string tally = to_text(indexer.tally());
  tokens.append(std::vector(tally.begin(), tally.end()));
  const Footer footer{.counts = indexer.counts(), .tally_bytes = std::ssize(tally)};
  return {tokens.commit(footer, footer.counts.conversations > 0 ? chat_path : path, threads), footer.counts,
          indexer.tally()};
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

// A job that waits for the lock still gets it, and then finds the cache file.
CacheLock::~CacheLock() {
  std::error_code ignored;
  fs::remove(file_.path(), ignored);
}

CacheLock::CacheLock(const fs::path& cache_file, Reporter& reporter) : file_(create_lock_file(cache_file)) {
  if (::flock(file_.descriptor(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return;
  reporter.waiting("Waiting for another process that is tokenizing the same data.");
  while (::flock(file_.descriptor(), LOCK_EX) != 0 && errno == EINTR) continue;
}

}  // namespace strata::data
