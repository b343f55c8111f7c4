#include "checkpoint/share.h"

#include <algorithm>

#include "core/io/checksum.h"
#include "core/tensor.h"

namespace strata::checkpoint {

std::string name_of_rank_file(int rank) {
  return fmt::format("rank-{:05}.bin", rank);
}

int64_t Share::add_part(int64_t bytes) {
  const int64_t offset = file_.bytes(), padded = whole_blocks(bytes);
  for (int64_t done = 0; done < padded; done += kBlockBytes)
    file_.blocks.push_back({offset + done, std::min(kBlockBytes, padded - done)});
  return offset;
}

void Share::add_extent(const SavedTensor& tensor, const Extent& extent) {
  const auto [entry, is_new] = numbers_.insert({{tensor.name, tensor.kind}, tensors_.size()});
  if (is_new) tensors_.push_back(tensor);
  tensors_[entry->second].extents.emplace_back(extent).file = 0;
}

std::string Share::encode() const {
  return checkpoint::encode({.files = {file_}, .tensors = tensors_});
}

Manifest merge_shares(const std::vector<std::string>& shares) {
  Manifest all = {.ranks = std::ssize(shares)};
  std::map<std::pair<std::string, std::string>, size_t> numbers;
  for (int rank = 0; rank < std::ssize(shares); ++rank) {
    Manifest share = decode_unchecked(shares[rank], "a rank's share");
    if (share.files.front().blocks.empty()) continue;
    for (SavedTensor& tensor : share.tensors) {
      const std::vector<Extent> extents = std::exchange(tensor.extents, {});
      const auto [entry, is_new] = numbers.insert({{tensor.name, tensor.kind}, all.tensors.size()});
      if (is_new) all.tensors.push_back(tensor);
      for (const Extent& extent : extents)
        all.tensors[entry->second].extents.emplace_back(extent).file = static_cast<int>(all.files.size());
    }
    all.files.push_back({name_of_rank_file(rank), std::move(share.files.front().blocks)});
  }
  return all;
}

void ShareWriter::write(int64_t offset, std::span<const std::byte> bytes) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return file_ || failure_; });
  if (failure_) return;
  lock.unlock();

  const size_t first = std::ranges::lower_bound(blocks_, offset, {}, &Block::offset) - blocks_.begin();
  STRATA_CHECK(first < blocks_.size() && blocks_[first].offset == offset);
  std::exception_ptr failure;
  try {
    const bool is_aligned = reinterpret_cast<uintptr_t>(bytes.data()) % kIoBlockBytes == 0;
    const bool in_place = is_aligned || file_->direct_descriptor() < 0;
    int64_t done = !in_place                                ? 0
                   : std::ssize(bytes) % kIoBlockBytes == 0 ? std::ssize(bytes)
                                                            : std::ssize(bytes) / kBlockBytes * kBlockBytes;
    write_blocks(first, bytes.first(done));
    for (; done < std::ssize(bytes); done += kBufferBytes) {
      const int64_t count = std::min(kBufferBytes, std::ssize(bytes) - done);
      const std::span<std::byte> padded = buffer_.bytes().first(whole_blocks(count));
      std::fill(std::copy_n(bytes.begin() + done, count, padded.begin()), padded.end(), std::byte{0});
      write_blocks(first + done / kBlockBytes, padded);
    }
  } catch (const std::exception&) {
    failure = std::current_exception();
  }

  lock.lock();
  written_ += divide_up(std::ssize(bytes), kBlockBytes);
  if (failure) failure_ = failure;
  if (failure || written_ == blocks_.size()) changed_.notify_all();
}

void ShareWriter::write_blocks(size_t first, std::span<const std::byte> bytes) {
  std::vector<Transfer> writes;
  for (size_t block = first; !bytes.empty(); bytes = bytes.subspan(blocks_[block++].bytes)) {
    STRATA_CHECK(block < blocks_.size() && blocks_[block].bytes <= std::ssize(bytes));
    writes.push_back({file_.get(),
                      blocks_[block].offset,
                      {const_cast<std::byte*>(bytes.data()), static_cast<size_t>(blocks_[block].bytes)}});
  }
  transfers_.run(IoDirection::write, writes,
                 [&](size_t index) { blocks_[first + index].checksum = checksum(writes[index].memory); });
}

void ShareWriter::open(std::unique_ptr<OpenFile> file) {
  const std::lock_guard lock(mutex_);
  file_ = std::move(file);
  changed_.notify_all();
}

void ShareWriter::abandon() {
  const std::lock_guard lock(mutex_);
  if (!failure_ && written_ < blocks_.size())
    failure_ = std::make_exception_ptr(Error("The job ended before the checkpoint was written."));
  changed_.notify_all();
}

std::vector<uint64_t> ShareWriter::close() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return failure_ || written_ == blocks_.size(); });
  if (failure_) std::rethrow_exception(failure_);
  const std::unique_ptr<OpenFile> file = std::move(file_);
  lock.unlock();
  if (file) file->sync();
  std::vector<uint64_t> checksums;
  checksums.reserve(blocks_.size());
  for (const Block& block : blocks_) checksums.push_back(block.checksum);
  return checksums;
}

}  // namespace strata::checkpoint
