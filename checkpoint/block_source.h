#pragma once

// The verified blocks of one checkpoint's files, from whichever copy is sound.

#include <deque>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/manifest.h"
#include "checkpoint/transfers.h"

namespace strata::checkpoint {

// All that it takes to read a block, on any rank.
struct BlockId {
  int64_t file = 0;
  Block block;
  int64_t file_bytes = 0;  // 0 in an index, which is read before that is known

  bool is_in_index() const { return file_bytes == 0; }
  bool operator==(const BlockId& other) const {
    return file == other.file && block.offset == other.block.offset;
  }
};

struct BlockRequest {
  BlockId id;
  std::span<std::byte> memory;
  bool is_filled = false;  // and verified
  std::string fault;       // of the first copy that was there but unusable

  // Sets is_filled if the memory matches the checksum.
  bool verify();
};

// The copies of a checkpoint that this host sees. For one thread at a time.
class LocalCopies {
 public:
  // Keeps references to the first two. The folders are tried in order.
  LocalCopies(FileSystem& files, const Manifest& manifest, std::vector<std::filesystem::path> folders,
              IoEngine engine);

  // Fills what it can.
  void fill(std::span<BlockRequest> requests);

 private:
  void fill_from(const std::filesystem::path& folder, int64_t file, std::span<BlockRequest> requests);

  FileSystem& files_;
  const Manifest& manifest_;
  std::vector<std::filesystem::path> folders_;
  Transfers transfers_;
};

// Reads ahead of its caller, in 24 MiB. For one thread.
class BlockSource {
 public:
  // Gets what no copy on this host could fill, on the caller's thread.
  using Fetch = std::function<void(std::span<BlockRequest> requests)>;

  // Keeps references to the first two.
  BlockSource(FileSystem& files, const Manifest& manifest, const std::vector<std::filesystem::path>& folders,
              IoEngine engine = IoEngine::io_uring, Fetch fetch = {});

  void expect(BlockId id);

  // Valid until the next call. Forgets what was expected before it, or everything if it was not expected.
  std::span<const std::byte> get(BlockId id);

  bool is_expected(BlockId id) const;

  // Out of turn, and without disturbing what is expected.
  std::string read_now(BlockId id);

  std::filesystem::path path_of(int64_t file) const { return home_ / manifest_.files[file].name; }

  // What was wrong with a copy for which another stood in, if that has happened.
  const std::string& mended_fault() const { return mended_fault_; }

 private:
  struct Batch {
    explicit Batch(LocalCopies copies) : copies(std::move(copies)) {}

    LocalCopies copies;
    IoBuffer buffer;
    std::vector<BlockRequest> requests;
    std::future<void> done;  // last, as its destructor waits
  };

  void start_batches();
  void retire_batch();
  void accept(const BlockRequest& request);

  const Manifest& manifest_;
  std::filesystem::path home_;
  Fetch fetch_;
  Batch spare_;                   // for read_now
  std::deque<BlockId> expected_;  // from the block last given on; the first `started_` are in active_
  size_t started_ = 0;
  size_t position_ = 0;  // of expected_.front() in the first active batch
  std::deque<std::unique_ptr<Batch>> active_, idle_;
  std::string mended_fault_;
};

}  // namespace strata::checkpoint
