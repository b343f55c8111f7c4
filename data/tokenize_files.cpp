#include "data/tokenize_files.h"

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <mutex>

#include "core/parallel_for.h"

namespace strata::data {
namespace {

// Hands out the chunks of all the files, numbered in order.
class ChunkQueue {
 public:
  struct Item {
    int64_t number;
    int64_t done_bytes;
    std::function<void(TokenBatch&)> encode;
  };

  ChunkQueue(const std::vector<DataFile>& files, const Encoding& encoding)
      : files_(files), encoding_(encoding) {}

  std::optional<Item> next() {
    const std::lock_guard lock(mutex_);
    try {
      for (; file_ < files_.size(); ++file_) {
        if (!reader_) reader_ = files_[file_].format.open(files_[file_].path, encoding_);
        if (auto chunk = reader_->next())
          return Item{count_++, done_bytes_ + chunk->file_offset, std::move(chunk->encode)};
        reader_.reset();
        done_bytes_ += files_[file_].bytes;
      }
      return std::nullopt;
    } catch (...) {  // it waits its turn, as an earlier chunk may fail too
      file_ = files_.size();
      return Item{count_++, done_bytes_, [failure = std::current_exception()](TokenBatch& /*batch*/) {
                    std::rethrow_exception(failure);
                  }};
    }
  }

 private:
  const std::vector<DataFile>& files_;
  Encoding encoding_;
  std::mutex mutex_;
  std::unique_ptr<Reader> reader_;
  size_t file_ = 0;
  int64_t count_ = 0;
  int64_t done_bytes_ = 0;
};

// Runs numbered actions in order, until one throws.
class Turnstile {
 public:
  // False if an earlier action failed. The next number's turn comes after an action that `is_last`.
  bool pass(int64_t number, bool is_last, const std::function<void()>& action) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return has_failed_ || next_ == number; });
    if (has_failed_) return false;
    changed_.notify_all();  // they wake when the lock is released
    has_failed_ = true;
    action();
    has_failed_ = false;
    if (is_last) ++next_;
    return true;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  int64_t next_ = 0;
  bool has_failed_ = false;
};

}  // namespace

void tokenize_files(const std::vector<DataFile>& files, const Encoding& encoding, int threads,
                    Reporter& reporter, const std::function<void(const TokenBatch&)>& append) {
  constexpr int64_t kQuietBytes = int64_t{8} << 20;
  int64_t total_bytes = 0;
  for (const DataFile& file : files) total_bytes += file.bytes;
  const auto report = [&](int64_t done_bytes) {
    if (total_bytes > kQuietBytes) reporter.progress("tokenizing", done_bytes, total_bytes);
  };
  ChunkQueue queue(files, encoding);
  Turnstile turnstile;
  const int64_t useful_threads = 8 * total_bytes / Reader::kChunkBytes + 1;  // it may be compressed
  parallel_for(std::min<int64_t>(threads, useful_threads), threads, [&](int64_t worker) {
    while (const auto item = queue.next()) {
      TokenBatch batch;
      std::exception_ptr failure;
      batch.hand_over = [&](TokenBatch& part) {
        turnstile.pass(item->number, false, [&] {
          try {
            if (!failure) append(part);
          } catch (...) {  // thrown by `finish`, as the caller would take it for a fault of its row
            failure = std::current_exception();
          }
        });
        part.ids.clear();
        part.labels.clear();
        part.ends.clear();
        part.tally = {};
      };
      try {
        item->encode(batch);
      } catch (...) {
        failure = std::current_exception();
      }
      const auto finish = [&] {
        if (failure) std::rethrow_exception(failure);
        append(batch);
        if (worker == 0 && item->done_bytes < total_bytes) report(item->done_bytes);
      };
      if (!turnstile.pass(item->number, true, finish)) return;
    }
  });
  report(total_bytes);
}

}  // namespace strata::data
