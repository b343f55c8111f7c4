#pragma once

// Saves checkpoints in the background. The caller writes its share once, to the fastest level of a save; the
// slower ones copy it from there, each on a thread of its own, and so hold nothing up.

#include <future>
#include <memory>
#include <optional>

#include "checkpoint/level_writer.h"
#include "checkpoint/share.h"

namespace strata::checkpoint {

struct SaverOptions {
  ByLevel<bool> levels;                            // those in use
  bool checks_run_folder = true;                   // for space; not if it is saved to only on request
  int64_t keep = 3;                                // in the run folder; 0: all
  int64_t other_bytes = 0;                         // that the run folder needs for the trained model
  std::map<std::string, std::string> attachments;  // small files, by name; the first rank's count

  // Runs on the first rank, on a background thread, just before a checkpoint on a disk gets its name.
  std::function<void()> before_commit;
};

struct Saved {
  Level level = Level::run;
  int64_t step = 0;
  std::filesystem::path path;
  double seconds = 0;
  std::string prune_fault;
};

// All ranks make the same calls, from one thread, and throw the same Shared errors.
class Saver {
 public:
  // Keeps a reference to `ranks`. Claims the hosts' folders, and refuses a disk that is too full.
  Saver(Storage storage, RankGroup& ranks, Share share, SaverOptions options);
  Saver(const Saver&) = delete;
  Saver& operator=(const Saver&) = delete;
  ~Saver();  // lets saves finish whose shares are written, and gives up the others

  int64_t bytes() const { return contents_.all_bytes; }  // of one checkpoint's tensors

  // Collects the saves that have ended on all ranks. Throws if one has failed.
  std::vector<Saved> poll();

  // A checkpoint may hold an update that has ruined the model, which only the next loss shows. So a save to
  // the run folder removes older ones only once it is vouched for, here or by a `wait`.
  void vouch(bool is_sound);

  // Whether, as of the last `poll`, a save to these levels would have to wait for an earlier one.
  bool must_wait(const ByLevel<bool>& levels) const;

  // Whether a slower level still copies the generation in shared memory that a new one would replace.
  bool is_held_up_by_copies() const;

  // Waits for what a save to these levels must; by default, for all. Then as `poll`.
  std::vector<Saved> wait(const ByLevel<bool>& levels = {{true, true, true}});

  // Starts a save that need not wait. Shared memory takes part in each, if it is in use. `header` has no
  // files or tensors, and counts on the first rank only. The caller writes all of its share to the result.
  std::shared_ptr<ShareWriter> begin(Manifest header, ByLevel<bool> levels);

  // Likewise, but only to the run folder, for a step that the other levels may have. No save is under way.
  std::shared_ptr<ShareWriter> begin_in_run_folder(Manifest header);

 private:
  struct Lane {
    std::optional<LevelWriter> writer;
    int64_t step = -1;  // of its latest save
    Level source = Level::run;
    std::future<Saved> save;  // valid until it has been collected
  };

  bool uses_hosts() const { return options_.levels[Level::memory] || options_.levels[Level::local]; }
  std::map<std::string, std::string> hand_out(std::map<std::string, std::string> attachments) const;
  void check_free_space();
  Level fastest_of(const ByLevel<bool>& levels) const;
  bool holds_up(Level level, const ByLevel<bool>& levels) const;
  std::shared_ptr<ShareWriter> begin_at(Level first, Manifest header, ByLevel<bool> levels);
  std::string write_first(LevelWriter& level, Manifest header, ShareWriter& share);
  Saved run(Level level, int64_t step, const std::function<std::string(LevelWriter&)>& fill,
            std::promise<std::string>* committed);

  Storage storage_;
  RankGroup& ranks_;
  Share share_;
  SaverOptions options_;
  Contents contents_;
  Manifest skeleton_;  // without the ranks' checksums; only the first rank's is whole
  std::shared_ptr<ShareWriter> latest_;
  std::optional<std::promise<bool>> verdict_;  // that the run folder's latest save waits for
  std::future<bool> is_sound_;                 // its other end
  ByLevel<Lane> lanes_;                        // last, so that the threads end first
};

}  // namespace strata::checkpoint
