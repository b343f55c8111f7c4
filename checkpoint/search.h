#pragma once

// Finds the newest checkpoint that is complete across the levels and the hosts, and loads it.

#include <memory>

#include "checkpoint/levels.h"
#include "checkpoint/reader.h"
#include "core/rank_group.h"
#include "core/reporter.h"
#include "core/shared_error.h"

namespace strata::checkpoint {

struct NoneUsable : Shared<InputError> {
  using Shared<InputError>::Shared;
};

// All ranks make the same calls, get the same answers, and throw the same Shared errors.
class Search {
 public:
  // Both keep references to `ranks` and `reporter`. The first looks in the job's own levels, and the second
  // at a checkpoint or a run folder that all ranks see.
  Search(Storage storage, RankGroup& ranks, Reporter& reporter);
  Search(Storage storage, const std::filesystem::path& path, RankGroup& ranks, Reporter& reporter);

  // The newest that has not proved unusable; null if there never was any. If there were some and none is
  // left, a NoneUsable that says what is wrong with each.
  const Manifest* current();

  // Its path if it is in a run folder, unless a faster level has it.
  std::string describe() const;

  // Runs `read` on each rank, which does not communicate. Returns false, after a notice, if the checkpoint
  // turns out to be damaged; `current` is then the one before.
  bool load(const std::function<void(Reader&)>& read);

 private:
  struct Place {
    Level level = Level::run;
    int64_t step = 0;
    std::filesystem::path folder;
    bool is_committed = true;
  };

  void agree_on_steps();
  std::vector<std::filesystem::path> folders() const;
  std::string open_newest();
  std::string find_holders();
  std::vector<int> holders_elsewhere(int64_t file) const;
  void reject(const std::string& fault);

  Storage storage_;
  RankGroup& ranks_;
  Reporter& reporter_;
  bool is_own_ = true;
  std::vector<Place> places_;   // that this rank sees, fastest first
  std::vector<int64_t> steps_;  // still to try, newest last
  std::string faults_;

  std::shared_ptr<const Manifest> manifest_;
  Level level_ = Level::run;
  std::vector<std::vector<Range>> seen_files_;  // by each rank
};

// Readies the job's levels for going on after `step`, which is 0 at a fresh start: finishes a commit of that
// step that only some hosts had made, and removes what is partial. Later checkpoints are removed from the
// hosts, but only renamed in the run folder. All ranks call this.
void tidy(const Storage& storage, int64_t step, RankGroup& ranks, Reporter& reporter);

// Removes the memory and local levels, once they are of no more use. All ranks call this.
void remove_host_levels(const Storage& storage, RankGroup& ranks);

}  // namespace strata::checkpoint
