#pragma once

#include "checkpoint/levels.h"
#include "core/ranks.h"
#include "engine/environment.h"
#include "engine/folder/folder_lock.h"
#include "engine/folder/run_record.h"
#include "job/job.h"

namespace strata::engine {

// Where the job keeps its checkpoints. Clears the hosts' levels that it uses of runs that cannot go on. All
// ranks call this; only the first has the run's record.
checkpoint::Storage open_storage(const Job& job, const RunRecord& record, const Environment& environment,
                                 Ranks& ranks);

// Refuses each change under the run folder once that is no longer this job's. A save runs in the background
// and finds its files by path, so it would otherwise go on in the folder of the next job with that name.
// The check and the change are two calls, so a process that is frozen between them still makes that one
// change.
class ClaimedFiles final : public FileSystem {
  using Path = std::filesystem::path;

 public:
  // Keeps a reference to `files`.
  ClaimedFiles(FileSystem& files, FolderClaim claim) : files_(files), claim_(std::move(claim)) {}

  std::unique_ptr<OpenFile> open_to_write(const Path& path) override {
    return files_.open_to_write(checked(path));
  }
  void make_folder(const Path& folder, Privacy privacy) override {
    files_.make_folder(checked(folder), privacy);
  }
  void rename(const Path& from, const Path& to) override { files_.rename(checked(from), to); }
  void remove(const Path& path) override { files_.remove(checked(path)); }

  std::unique_ptr<OpenFile> open(const Path& path) override { return files_.open(path); }
  bool exists(const Path& path) override { return files_.exists(path); }
  std::vector<std::string> list(const Path& folder) override { return files_.list(folder); }
  void sync_folder(const Path& folder) override { files_.sync_folder(folder); }
  std::optional<int64_t> free_bytes(const Path& path) override { return files_.free_bytes(path); }
  std::unique_ptr<Lock> try_lock(const Path& folder) override { return files_.try_lock(folder); }

 private:
  Path checked(Path path) const {
    if ((path / "").native().starts_with((claim_.folder / "").native())) claim_.check();
    return path;
  }

  FileSystem& files_;
  FolderClaim claim_;
};

}  // namespace strata::engine
