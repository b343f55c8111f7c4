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
#include "core/rank_group.h"

namespace strata::checkpoint {

class Share {
 public:
  // Reserves space for bytes that will be written together, and gives their offset in the file.
  int64_t add_part(int64_t bytes);

  // `tensor` has no extents, and `extent.file` is not read.
  void add_extent(const SavedTensor& tensor, const Extent& extent);

  const StoredFile& file() const { return file_; }  // without a name or checksums

  // The file, under this rank's name and with these checksums if there are any, and the extents in it.
  Manifest manifest(int rank, std::span<const uint64_t> checksums = {}) const;

 private:
  StoredFile file_;
  std::vector<SavedTensor> tensors_;
  std::map<std::pair<std::string, std::string>, size_t> numbers_;  // by name and kind
};

// All ranks. Gives the first one the tensors of all shares, with the files that each lies in, and no extents.
// Throws a Shared error unless each element has exactly one writer.
std::vector<SavedTensor> list_tensors(const Share& share, RankGroup& ranks);

// A share's file, while one checkpoint is written. One thread fills it, and another opens and closes it.
class ShareWriter {
 public:
  // The share's parts follow `index_bytes` in the file.
  ShareWriter(const Share& share, IoEngine engine, int64_t index_bytes = 0)
      : blocks_(share.file().blocks), index_bytes_(index_bytes), transfers_(engine) {}

  // Writes a part, or a stretch of one that starts at a multiple of kBlockBytes in it and ends at one or with
  // the part. Returns once the memory is free again. Waits for `open`, and leaves any failure to `finish`.
  void write(int64_t offset, std::span<const std::byte> bytes);

  void open(std::unique_ptr<OpenFile> file);

  // Makes `write` do nothing and `finish` throw, unless all has been written.
  void abandon();

  // Waits until all parts have been written. Gives each block's checksum.
  std::vector<uint64_t> finish();

  // After that, writes the index and syncs the file.
  void close(std::string_view index = {});

 private:
  void write_blocks(size_t first, std::span<const std::byte> bytes);

  std::vector<Block> blocks_;
  int64_t index_bytes_;
  Transfers transfers_;
  IoBuffer buffer_;  // for what is not aligned

  std::mutex mutex_;
  std::condition_variable changed_;
  std::unique_ptr<OpenFile> file_;
  size_t written_ = 0;  // blocks
  std::exception_ptr failure_;
};

}  // namespace strata::checkpoint
