#include "checkpoint/share.h"

#include <algorithm>

#include "core/io/checksum.h"
#include "core/random.h"
#include "core/shared_error.h"
#include "core/tensor.h"

namespace strata::checkpoint {

namespace {

// The marks of some boxes add up to that of the box that they tile, and otherwise all but never do.
uint64_t mark_of(const SavedTensor& tensor, const Box& box) {
  const uint64_t key = random_key(random_key(0, tensor.kind), tensor.name);
  const auto at = [&](int64_t row, int64_t column) { return random_bits(random_bits(key, row), column); };
  return at(box.rows.first, box.columns.first) - at(box.rows.first, box.columns.end()) -
         at(box.rows.end(), box.columns.first) + at(box.rows.end(), box.columns.end());
}

std::string join_lists(std::string_view lower, std::string_view higher) {
  Manifest all = decode_unchecked(lower, "a rank's share");
  const TensorIndex listed(all);
  std::vector<SavedTensor> added;
  for (SavedTensor& tensor : decode_unchecked(higher, "a rank's share").tensors) {
    if (const SavedTensor* same = listed.find(tensor.name, tensor.kind)) {
      all.tensors[same - all.tensors.data()].files.count = tensor.files.end() - same->files.first;
    } else {
      added.push_back(std::move(tensor));
    }
  }
  all.tensors.insert(all.tensors.end(), added.begin(), added.end());
  return encode(all);
}

}  // namespace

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

Manifest Share::manifest(int rank, std::span<const uint64_t> checksums) const {
  Manifest own = {.files = {{name_of_rank_file(rank), file_.blocks}}, .tensors = tensors_};
  for (size_t block = 0; block < checksums.size(); ++block)
    own.files.front().blocks[block].checksum = checksums[block];
  return own;
}

std::vector<SavedTensor> list_tensors(const Share& share, RankGroup& ranks) {
  Manifest own = {.tensors = share.manifest(ranks.rank()).tensors};
  uint64_t marks = 0;
  for (SavedTensor& tensor : own.tensors) {
    for (const Extent& extent : std::exchange(tensor.extents, {})) marks += mark_of(tensor, extent.box);
    tensor.files = {ranks.rank(), 1};
  }
  const std::string joined = ranks.reduce(encode(own), join_lists);
  std::vector<SavedTensor> tensors;
  if (ranks.rank() == 0) tensors = decode_unchecked(joined, "the ranks' shares").tensors;
  for (const SavedTensor& tensor : tensors)
    marks -= mark_of(tensor, {{0, tensor.shape.front()}, {0, tensor.row_length()}});
  if (ranks.sum(marks) != 0)
    throw Shared<Error>("The ranks' shares of a checkpoint overlap or leave a gap. Please report this.");
  return tensors;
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
                      index_bytes_ + blocks_[block].offset,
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

std::vector<uint64_t> ShareWriter::finish() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return failure_ || written_ == blocks_.size(); });
  if (failure_) std::rethrow_exception(failure_);
  std::vector<uint64_t> checksums;
  checksums.reserve(blocks_.size());
  for (const Block& block : blocks_) checksums.push_back(block.checksum);
  return checksums;
}

void ShareWriter::close(std::string_view index) {
  STRATA_CHECK(std::ssize(index) == index_bytes_);
  std::unique_lock lock(mutex_);
  const std::unique_ptr<OpenFile> file = std::move(file_);
  lock.unlock();
  for (int64_t done = 0; done < index_bytes_; done += kBufferBytes) {
    const std::span<std::byte> memory = buffer_.bytes().first(std::min(kBufferBytes, index_bytes_ - done));
    index.copy(reinterpret_cast<char*>(memory.data()), memory.size(), done);
    transfers_.run(IoDirection::write, {file.get(), done, memory});
  }
  file->sync();
}

}  // namespace strata::checkpoint
