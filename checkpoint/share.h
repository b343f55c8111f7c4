#pragma once

// One rank's share of every checkpoint of a job: a file, and the extents that lie in it.

#include <condition_variable>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/manifest.h"
#include "checkpoint/transfers.h"

namespace strata::checkpoint {

std::string name_of_rank_file(int rank);

class Share {
 public:
  // Reserves space for bytes that will be written together, and gives their offset in the file.
  int64_t add_part(int64_t bytes);

  // `tensor` has no extents, and `extent.file` is not read.
  void add_extent(const SavedTensor& tensor, const Extent& extent);

  const StoredFile& file() const { return file_; }  // without a name or checksums

  // For `merge_shares` on another rank.
  std::string encode() const;

 private:
  StoredFile file_;
  std::vector<SavedTensor> tensors_;
  std::map<std::pair<std::string, std::string>, size_t> numbers_;  // by name and kind
};

// The files and tensors of all ranks' shares. A rank that has nothing to write has no file.
Manifest merge_shares(const std::vector<std::string>& shares);

// A share's file, while one checkpoint is written. One thread fills it, and another opens and closes it.
class ShareWriter {
 public:
  ShareWriter(const Share& share, IoEngine engine) : blocks_(share.file().blocks), transfers_(engine) {}

  // Writes a part, or a stretch of one that starts at a multiple of kBlockBytes in it and ends at one or with
  // the part. Returns once the memory is free again. Waits for `open`, and leaves any failure to `close`.
  void write(int64_t offset, std::span<const std::byte> bytes);

  void open(std::unique_ptr<OpenFile> file);

  // Makes `write` do nothing and `close` throw, unless all has been written.
  void abandon();

  // Waits until all has been written, and syncs the file. Gives each block's checksum.
  std::vector<uint64_t> close();

 private:
  void write_blocks(size_t first, std::span<const std::byte> bytes);

  std::vector<Block> blocks_;
  Transfers transfers_;
  IoBuffer buffer_;  // for what is not aligned

  std::mutex mutex_;
  std::condition_variable changed_;
  std::unique_ptr<OpenFile> file_;
  size_t written_ = 0;  // blocks
  std::exception_ptr failure_;
};

}  // namespace strata::checkpoint
