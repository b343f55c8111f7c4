#pragma once

#include <array>
#include <chrono>
#include <functional>
#include <memory>
#include <vector>

#include "engine/run/wait_meter.h"
#include "offload/host_threads.h"
#include "parallel/program.h"

namespace strata::engine {

// Sees each action but those of the issuing thread.
class ActionWatcher {
 public:
  using Time = std::chrono::steady_clock::time_point;
  virtual ~ActionWatcher() = default;

  // Just before and after it is queued on the device.
  virtual void starts(const Action& action, Stream& stream) = 0;
  virtual void ends(const Action& action, Stream& stream) = 0;

  // From the thread of the host that has run it.
  virtual void ran(const Action& action, Time start, Time end) = 0;
};

// Decides when each action is issued, and makes its stream wait for the others. It does not know what actions
// do.
//
// A device cannot wait for a thread of the host, so an action is held back until those it needs are over. Its
// stream's later actions wait with it, and other streams go on. Compute and communication keep one order, as
// all ranks must.
class Dispatcher {
 public:
  // Keeps references to the first two. Units may use the side stream even if no action does.
  Dispatcher(Device& device, const std::vector<Program>& programs, bool has_side_stream,
             std::optional<uint64_t> disturbance_seed);

  // Has `issue` queue each action on its `stream`, `post` it, or do it if it is the issuing thread's. Gives
  // how long compute waited, if the program trains.
  WaitSeconds run(int program, const std::function<void(const Action&)>& issue);

  Stream& stream(StreamKind kind) { return *streams_[static_cast<int>(kind)]; }
  void post(const Action& action, std::function<void()> work);

  // Waits for all that has been issued.
  void synchronize();

  void set_watcher(ActionWatcher* watcher) { watcher_ = watcher; }  // or null

 private:
  // The latest run of an action.
  struct Latest {
    std::unique_ptr<Event> event;         // on the device, if it signals
    offload::HostThreads::Ticket ticket;  // on a thread of the host
    WaitCause cause = WaitCause::link;    // what made it late, as far as is known
    bool next_waits = false;  // on the compute stream: the action after it waits for another stream
  };

  // Actions that are issued in order.
  struct Lane {
    std::vector<int> actions;
    size_t issued = 0;
    std::optional<ActionRef> held_by;  // what the next one was last found to lack

    int next() const { return issued < actions.size() ? actions[issued] : INT32_MAX; }
  };

  struct Track {
    std::vector<Latest> latest;
    std::array<Lane, kStreamCount> lanes;
    std::vector<int> barriers;  // the issuing thread's own actions, and then none
    bool first_waits = false;   // as Latest::next_waits
    bool uses_threads = false;
    bool sees_last_wait = true;  // once the results are in, the meter's events can be read
    bool waits_at_end = false;
    WaitCause last_cause = WaitCause::link;  // of the wait after the last compute
  };

  const Action& action_at(ActionRef ref) const { return programs_[ref.program].actions[ref.action]; }
  Latest& latest(ActionRef ref) { return tracks_[ref.program].latest[ref.action]; }

  void add_track(Device& device, const Program& program);
  bool is_ready(int program, Lane& lane);
  void issue_next(int program, Lane& lane, const std::function<void(const Action&)>& issue);
  void await_on_thread(const Action& action, Latest& own);

  const std::vector<Program>& programs_;
  std::vector<Track> tracks_;
  WaitMeter meter_;
  ActionWatcher* watcher_ = nullptr;
  offload::HostThreads::Ticket posted_;
  std::array<std::unique_ptr<Stream>, kStreamCount> streams_;  // null unless a program uses it
  offload::HostThreads threads_;                               // last, since its jobs use the rest
};

}  // namespace strata::engine
