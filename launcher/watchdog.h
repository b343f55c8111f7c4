#pragma once

#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "core/mpi/world.h"
#include "core/rank_tree.h"
#include "core/reporter.h"

namespace strata::launcher {

// Ends the job, from a thread of its own, when a rank falls silent or no rank makes progress for the timeout.
// Progress is an action issued, a message moved, a file read or written, or memory touched for the first
// time. The first rank judges the job, and each other rank its parent in the tree of ranks. Beats pass only
// between neighbours in that tree, until a silence or a stall makes the first rank call the roll.
class Watchdog {
 public:
  // Keeps references to the first two. Does nothing with a timeout of 0. The first rank calls `on_look` at
  // each look.
  Watchdog(Vitals& vitals, Reporter& reporter, double timeout_seconds, std::function<void()> on_look);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  // Without a world it judges this process alone. `names` are those of the ranks: "rank 3 on node7".
  void watch(World* world, std::vector<std::string> names);

 private:
  struct Peer {
    Beat beat;
    double silent_seconds = 0;
  };

  void keep_watch(const std::stop_token& stop);
  void look(double seconds);
  void listen(const TreeNode& node, double seconds);
  double longest_silence() const;
  Beat make_beat(const TreeNode& node) const;
  void send_beats(const TreeNode& node);
  Failure describe_job(double least_silence) const;
  [[noreturn]] void end_job(const Failure& failure);

  Vitals& vitals_;
  Reporter& reporter_;
  double timeout_seconds_, period_seconds_;
  std::function<void()> on_look_;

  std::mutex mutex_;  // guards the rest
  World* world_ = nullptr;
  int rank_ = 0;
  std::vector<std::string> names_;
  std::vector<Peer> peers_;  // by rank
  double stalled_seconds_ = 0;
  int64_t moved_bytes_ = 0, page_faults_ = 0;
  std::jthread thread_;
};

}  // namespace strata::launcher
