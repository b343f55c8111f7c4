#pragma once

// The commit protocol of one level: write under a temporary name, sync, agree, rename, sync the parent, and
// only then prune.

#include <map>
#include <memory>
#include <optional>
#include <set>

#include "checkpoint/levels.h"
#include "checkpoint/manifest.h"
#include "checkpoint/transfers.h"
#include "core/rank_group.h"

namespace strata::checkpoint {

// What all checkpoints of a job have in common.
struct Contents {
  int64_t file_bytes = 0;                          // of this rank
  int64_t all_bytes = 0;                           // of all ranks' files
  std::map<std::string, std::string> attachments;  // small files, by name; on each host's first rank
};

// All ranks make the same calls, each from one thread at a time, and throw the same Shared errors.
class LevelWriter {
 public:
  // Keeps references to the first two. `keep` counts the run folder's checkpoints; 0 is all.
  LevelWriter(const Storage& storage, const Contents& contents, Level level, int64_t keep,
              std::unique_ptr<RankGroup> ranks);

  RankGroup& ranks() { return *ranks_; }

  // How many bytes more than now the level will take on this rank's disk; 0 unless the rank leads. Local.
  int64_t bytes_to_come() const;

  // Gives this rank's file in a new partial checkpoint, at its full size.
  std::unique_ptr<OpenFile> begin(int64_t step);

  // Fills and syncs that file from the one at `source`.
  void copy(const std::filesystem::path& source, OpenFile* file);

  // Once each rank has synced its file. `before_rename` runs on the first rank.
  void commit(int64_t step, const std::string& manifest, const std::function<void()>& before_rename);

  // Gives what went wrong, if anything did: that loses no checkpoint, so it is no error.
  std::string prune();

  // Removes what a failed save has left, as far as it can. Local.
  void discard(int64_t step);

  std::filesystem::path path_of(int64_t step) const;

 private:
  std::filesystem::path partial_path_of(int64_t step) const;
  void meet_partners();
  std::unique_ptr<OpenFile> open_file(int64_t step, int rank, int64_t bytes);
  void recycle_oldest(const std::filesystem::path& partial);
  std::optional<Manifest> manifest_of(int64_t step) const;
  void rescue_foreign_files(int64_t step, const Manifest& manifest);
  void exchange_with_partners(int64_t step);

  const Storage& storage_;
  const Contents& contents_;
  FileSystem& files_;
  Level level_;
  int64_t keep_;
  std::unique_ptr<RankGroup> ranks_;
  bool leads_;
  std::optional<HostShelf> claimed_;
  std::filesystem::path shelf_;
  std::vector<int> partners_;          // of each rank, if the level has copies on other hosts
  std::map<int, int64_t> kept_files_;  // the sizes of the files that this rank writes, by their ranks
  int64_t shelf_file_bytes_;           // of all ranks' files in one checkpoint on the shelf
  std::set<int64_t> milestones_;       // the steps that pruning has found to be some
  Transfers transfers_;
  IoBuffer buffer_;
};

}  // namespace strata::checkpoint
