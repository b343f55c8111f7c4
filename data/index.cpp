// In a file, the tables are followed by their starts and end, and then by the identity.

#include "data/index.h"

#include <cstring>
#include <deque>

#include "core/hash.h"
#include "core/rank_group.h"
#include "data/cache_folder.h"

namespace strata::data {
namespace {

constexpr int kIndexVersion = 1;  // raise it when any table changes

// A walk over no more than this takes a few milliseconds.
constexpr int64_t kMostWalkedDocuments = int64_t{1} << 16, kMostWalkedTokens = int64_t{1} << 28;

}  // namespace

Index::Index(const TokenStore& store, std::string_view purpose, int tables, Fill fill, Reporter& reporter)
    : origin_(store.origin()),
      identity_(digest(fmt::format("{} {}", origin_.identity, purpose))),
      path_(origin_.cache_folder / fmt::format("{}.v{}.index", identity_, kIndexVersion)),
      fill_(std::move(fill)),
      starts_(tables + 1) {
  if (store.counts().documents > kMostWalkedDocuments || store.counts().tokens > kMostWalkedTokens) {
    file_ = open_or_build(reporter);
    const auto bytes = static_cast<int64_t>(starts_.size() * sizeof(int64_t));
    read_at(file_->size() - std::ssize(identity_) - bytes, std::as_writable_bytes(std::span(starts_)));
    return;
  }
  std::vector<std::string> parts(tables);
  fill_([&](int table, std::string_view bytes) { parts[table] += bytes; });
  for (int table = 0; table < tables; ++table) starts_[table + 1] = std::ssize(memory_ += parts[table]);
}

std::shared_ptr<const CacheFile> Index::open() const {
  std::optional<CacheFile> file = CacheFile::open(path_);
  if (!file || file->size() < std::ssize(identity_)) return nullptr;
  std::string end(identity_.size(), '\0');
  try {
    file->read_at(file->size() - std::ssize(end), end.data(), std::ssize(end));
  } catch (const DamagedCacheError&) {
    return nullptr;
  }
  return end == identity_ ? std::make_shared<CacheFile>(*std::move(file)) : nullptr;
}

std::shared_ptr<const CacheFile> Index::open_or_build(Reporter& reporter) const {
  if (auto file = open()) return file;
  const CacheLock lock(path_, reporter);
  if (auto file = open()) return file;
  if (path_exists(path_)) reporter.notice(fmt::format("{} is damaged, so it is made again.", path_.string()));

  std::deque<CacheWriter> parts;
  std::vector<int64_t> starts(starts_.size());
  while (parts.size() + 1 < starts.size()) parts.emplace_back(path_);
  fill_([&](int table, std::string_view bytes) {
    parts[table].write(bytes);
    starts[table + 1] += std::ssize(bytes);
  });
  for (size_t table = 1; table < parts.size(); ++table) {
    parts.front().write(parts[table]);
    starts[table + 1] += starts[table];
  }
  parts.front().write(pack(starts) + identity_);
  auto file = std::make_shared<CacheFile>(parts.front().commit(path_));
  trim_cache(path_, origin_.cache_limit_bytes);
  return file;
}

void Index::read_at(int64_t offset, std::span<std::byte> into) const {
  std::unique_lock lock(mutex_);
  std::shared_ptr<const CacheFile> file = file_;
  lock.unlock();
  if (!file) {
    memory_.copy(reinterpret_cast<char*>(into.data()), into.size(), offset);
    return;
  }
  try {
    file->read_at(offset, into.data(), std::ssize(into));
  } catch (const DamagedCacheError&) {
    lock.lock();
    if (Reporter silent; file_ == file) file_ = open_or_build(silent);
    file_->read_at(offset, into.data(), std::ssize(into));
  }
}

}  // namespace strata::data
