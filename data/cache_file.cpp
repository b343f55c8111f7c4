#include "data/cache_file.h"

#include <sys/file.h>

#include <algorithm>
#include <cerrno>

#include "core/hash.h"
#include "core/rank_group.h"
#include "core/tensor.h"
#include "data/cache_folder.h"

namespace strata::data {
namespace {

constexpr int64_t kPageBytes = 4096, kChecksumBytes = 8, kPayloadBytes = kPageBytes - kChecksumBytes;
constexpr int64_t kPagesAtOnce = 256;

std::string checksum_of_page(std::string_view payload, int64_t page) {
  return to_message(quick_hash(payload) + page);
}

File create_lock_file(const std::filesystem::path& cache_file) {
  std::error_code error;
  if (cache_file.has_parent_path()) std::filesystem::create_directories(cache_file.parent_path(), error);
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

CacheFile::CacheFile(File file, std::filesystem::path path) : file_(std::move(file)), path_(std::move(path)) {
  const int64_t bytes = file_.size();
  size_ = bytes - divide_up(bytes, kPageBytes) * kChecksumBytes;
}

std::optional<CacheFile> CacheFile::open(const std::filesystem::path& path) {
  if (!path_exists(path)) return std::nullopt;
  CacheFile cache(File::open(path), path);
  mark_in_use(cache.file_);
  if (cache.size_ <= 0) return std::nullopt;
  std::string block;
  for (int64_t offset = cache.size_ < kLargeBytes ? 0 : cache.size_ - 1; offset < cache.size_;
       offset += std::ssize(block)) {
    block.resize(std::min(kPagesAtOnce * kPayloadBytes, cache.size_ - offset));
    if (!cache.try_read(offset, block)) return std::nullopt;
  }
  return cache;
}

bool CacheFile::try_read(int64_t offset, std::span<char> into) const {
  thread_local std::string pages;
  while (!into.empty()) {
    const int64_t first = offset / kPayloadBytes;
    const int64_t end = std::min(divide_up(offset + std::ssize(into), kPayloadBytes), first + kPagesAtOnce);
    pages.resize(std::min(end * kPayloadBytes, size_) - first * kPayloadBytes +
                 (end - first) * kChecksumBytes);
    try {
      file_.read_at(first * kPageBytes, pages.data(), std::ssize(pages));
    } catch (const Error&) {
      if (file_.size() < first * kPageBytes + std::ssize(pages)) return false;
      throw;
    }
    for (int64_t page = first; page < end; ++page) {
      const std::string_view whole = std::string_view(pages).substr((page - first) * kPageBytes, kPageBytes);
      const std::string_view payload = whole.substr(0, whole.size() - kChecksumBytes);
      if (!whole.ends_with(checksum_of_page(payload, page))) return false;
      const size_t count = payload.copy(into.data(), into.size(), offset - page * kPayloadBytes);
      into = into.subspan(count);
      offset += static_cast<int64_t>(count);
    }
  }
  return true;
}

void CacheFile::read_at(int64_t offset, void* into, int64_t bytes) const {
  STRATA_CHECK(offset >= 0 && bytes >= 0 && offset + bytes <= size_);
  if (try_read(offset, {static_cast<char*>(into), static_cast<size_t>(bytes)})) return;
  // Another process may have put a sound file in its place.
  std::error_code ignored;
  if (std::filesystem::equivalent(fmt::format("/proc/self/fd/{}", file_.descriptor()), path_, ignored))
    std::filesystem::remove(path_, ignored);
  throw DamagedCacheError("{}: the file is damaged, and has been removed. The same command makes it again.",
                          path_.string());
}

CacheWriter::CacheWriter(const std::filesystem::path& path)
    : writer_(File::create(fmt::format("{}.{}.partial", path.string(), random_name()))),
      reader_(File::open(writer_.path())) {
  mark_in_use(reader_);
}

CacheWriter::~CacheWriter() {
  std::error_code ignored;
  std::filesystem::remove(writer_.path(), ignored);
}

void CacheWriter::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const std::string_view part = bytes.substr(0, kPayloadBytes - page_bytes_);
    bytes.remove_prefix(part.size());
    pages_ += part;
    page_bytes_ += std::ssize(part);
    if (page_bytes_ == kPayloadBytes) end_page();
    if (std::ssize(pages_) < kPagesAtOnce * kPageBytes) continue;
    writer_.write(pages_);
    pages_.clear();
  }
}

void CacheWriter::end_page() {
  pages_ += checksum_of_page(std::string_view(pages_).substr(pages_.size() - page_bytes_), page_++);
  page_bytes_ = 0;
}

CacheFile CacheWriter::finish(const std::filesystem::path& path) {
  if (page_bytes_ > 0) end_page();
  writer_.write(pages_);
  return {std::move(reader_), path};
}

void CacheWriter::write(CacheWriter& other) {
  const CacheFile written = other.finish(other.writer_.path());
  std::string block;
  for (int64_t done = 0; done < written.size(); done += std::ssize(block)) {
    block.resize(std::min(kPagesAtOnce * kPayloadBytes, written.size() - done));
    written.read_at(done, block.data(), std::ssize(block));
    write(block);
  }
}

CacheFile CacheWriter::commit(const std::filesystem::path& path) {
  CacheFile written = finish(path);
  writer_.sync();
  std::error_code error;
  std::filesystem::rename(writer_.path(), path, error);
  // Where locks do not reach across machines, another job may have swept the file away to write its own.
  if (error && error != std::errc::no_such_file_or_directory)
    throw Error("{}: cannot write: {}.", path.string(), error.message());
  return written;
}

CacheLock::CacheLock(const std::filesystem::path& cache_file)
    : file_(create_lock_file(cache_file)),
      is_held_(::flock(file_.descriptor(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) {}

CacheLock::CacheLock(const std::filesystem::path& cache_file, Reporter& reporter) : CacheLock(cache_file) {
  if (std::exchange(is_held_, true)) return;
  reporter.waiting("Waiting for another process that is tokenizing or indexing the same data.");
  while (::flock(file_.descriptor(), LOCK_EX) != 0 && errno == EINTR) continue;
}

// A process that waits for the lock still gets it, and then finds the cache file.
CacheLock::~CacheLock() {
  std::error_code ignored;
  if (is_held_) std::filesystem::remove(file_.path(), ignored);
}

}  // namespace strata::data
