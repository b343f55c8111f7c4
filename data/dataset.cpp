#include "data/dataset.h"

#include <algorithm>
#include <limits>

#include "core/error.h"
#include "core/text.h"
#include "data/hash.h"
#include "data/readers/file_list.h"
#include "data/tokenize_files.h"

namespace strata {
namespace {

namespace fs = std::filesystem;

fs::file_time_type modified_time(const fs::path& path) {
  std::error_code ignored;
  return fs::last_write_time(path, ignored);
}

std::vector<DataFile> find_files(const std::string& source, Reporter& reporter) {
  std::vector<DataFile> files;
  std::vector<fs::path> empty;
  for (const fs::path& path : list_data_files(source, reporter)) {
    const File file = File::open(path);
    if (file.size() == 0) {
      empty.push_back(path);
    } else {
      files.push_back({path, detect_format(file, reporter), file.size(), modified_time(path)});
    }
  }
  if (files.empty()) throw InputError("{}: the dataset is empty.", source);
  if (!empty.empty()) {
    reporter.notice(
        fmt::format("{} is empty{}.", empty.front().string(),
                    empty.size() > 1 ? fmt::format(", like {} more of the files", empty.size() - 1) : ""));
  }
  return files;
}

std::string fingerprint_of(const std::vector<DataFile>& files, const DatasetSource& source,
                           Reporter& reporter) {
  constexpr int64_t kQuietBytes = int64_t{256} << 20;
  int64_t total_bytes = 0, done_bytes = 0;
  for (const DataFile& file : files) total_bytes += file.bytes;
  const auto on_progress = [&](int64_t done) {
    if (total_bytes > kQuietBytes) reporter.progress("reading data", done_bytes + done, total_bytes);
  };
  std::string fingerprint = source.tokenizer != nullptr ? source.tokenizer->fingerprint() : "none";
  for (const DataFile& file : files) {
    const std::string contents = digest_file(File::open(file.path), file.bytes, source.threads, on_progress);
    fingerprint = digest(fmt::format("{} {} {}", fingerprint, file.format.name, contents));
    done_bytes += file.bytes;
  }
  return fingerprint;
}

// Otherwise the new contents would be cached under the fingerprint of the old.
void check_unchanged(const std::vector<DataFile>& files) {
  for (const DataFile& file : files) {
    if (File::open(file.path).size() != file.bytes || modified_time(file.path) != file.modified) {
      throw InputError("{}: the file changed while it was read. Run again once it is complete.",
                       file.path.string());
    }
  }
}

TokenCache open_or_build(const fs::path& path, const std::vector<DataFile>& files,
                         const DatasetSource& source, Reporter& reporter) {
  // A cache with an id outside this model's vocabulary is passed over: reading the files names the line.
  const auto fits = [&](const TokenCache& cache) {
    return cache.counts().highest_id < source.vocabulary_size;
  };
  if (auto cache = TokenCache::open(path, source.threads, reporter); cache && fits(*cache))
    return std::move(*cache);
  const CacheLock lock(path, reporter);
  auto cache = TokenCache::open(path, source.threads, reporter);
  if (cache && fits(*cache)) return std::move(*cache);
  if (std::error_code ignored; !cache && fs::exists(path, ignored)) {
    reporter.notice(fmt::format("{} is damaged, so the data is tokenized again.", path.string()));
  }
  const Encoding encoding{source.tokenizer,
                          std::min<int64_t>(source.vocabulary_size, std::numeric_limits<int32_t>::max())};
  return TokenCache::build(path, source.threads, [&](const TokenCache::Append& append) {
    tokenize_files(files, encoding, source.threads, reporter, append);
    check_unchanged(files);
  });
}

void check_targets(const TokenCounts& counts, const std::string& source, Reporter& reporter) {
  if (counts.documents == 0) throw InputError("{}: the dataset is empty.", source);
  if (counts.targets == 0) {
    throw InputError(
        "{}: there is nothing to train on: no target in any of its {} documents. A target is a token after a "
        "document's first whose label is not -100.",
        source, counts.documents);
  }
  if (counts.documents_without_targets > 0) {
    reporter.notice(fmt::format("{}: no target in {} of {} documents (a single token, or all labels -100).",
                                source, counts.documents_without_targets, counts.documents));
  }
}

}  // namespace

Dataset Dataset::open(const DatasetSource& source, Reporter& reporter) {
  STRATA_CHECK(source.vocabulary_size > 0);
  const std::vector<DataFile> files = find_files(source.path, reporter);
  Dataset dataset;
  dataset.fingerprint_ = fingerprint_of(files, source, reporter);
  const fs::path path =
      source.cache_folder / fmt::format("{}.v{}.tokens", dataset.fingerprint_, TokenCache::kVersion);
  dataset.cache_ = std::make_shared<TokenCache>(open_or_build(path, files, source, reporter));
  check_targets(dataset.cache_->counts(), source.path, reporter);
  return dataset;
}

int64_t Dataset::document_count() const {
  return cache_->counts().documents;
}

int64_t Dataset::token_count() const {
  return cache_->counts().tokens;
}

int64_t Dataset::target_count() const {
  return cache_->counts().targets;
}

Document Dataset::document(int64_t index, int64_t most_tokens) const {
  DocumentExtent extent{};
  cache_->read_extents(index, {&extent, 1});
  const int64_t length = std::min(extent.length, most_tokens);
  Document document{std::vector<int32_t>(length), std::vector<int32_t>(length)};
  cache_->read_ids(extent, 0, document.input_ids);
  cache_->read_labels(extent, 0, document.labels);
  return document;
}

DocumentSize Dataset::document_size(int64_t index) const {
  DocumentExtent extent{};
  cache_->read_extents(index, {&extent, 1});
  // Only a row has labels of its own, and a row fits in memory.
  std::vector<int32_t> labels(extent.first_label >= 0 ? extent.length - 1 : 0);
  cache_->read_labels(extent, 1, labels);
  return {extent.length, extent.length - 1 - std::count(labels.begin(), labels.end(), kIgnoredLabel)};
}

const std::string& Dataset::fingerprint() const {
  return fingerprint_;
}

}  // namespace strata
