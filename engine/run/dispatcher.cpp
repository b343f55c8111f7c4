#include "engine/run/dispatcher.h"

#include <algorithm>
#include <span>
#include <utility>

namespace strata::engine {
namespace {

constexpr int kMainLane = 0;

bool communicates(StreamKind kind) {
  return kind == StreamKind::communication || kind == StreamKind::exchange || kind == StreamKind::gather;
}

int lane_of(StreamKind kind) {
  const bool keeps_order = kind == StreamKind::compute || kind == StreamKind::side_compute ||
                           communicates(kind) || kind == StreamKind::host;
  return keeps_order ? kMainLane : static_cast<int>(kind);
}

WaitCause cause_of(StreamKind kind) {
  if (communicates(kind)) return WaitCause::ranks;
  if (kind == StreamKind::host_update) return WaitCause::host_update;
  if (kind == StreamKind::snapshot) return WaitCause::checkpoint;
  return is_host_thread(kind) ? WaitCause::disk : WaitCause::link;
}

// A wait for the side stream is none, since the device computes meanwhile.
bool may_idle_before(const Action& action, const std::vector<Program>& programs) {
  return std::ranges::any_of(action.waits, [&](const ActionRef& wait) {
    return programs[wait.program].actions[wait.action].stream != StreamKind::side_compute;
  });
}

// Whether the host's own waits show that compute has come to the last action that waits for another stream.
// Not always: a rank's last action may feed only other ranks, while its share of the results is long done.
bool host_sees_last_wait(const Program& program, int number) {
  std::array<int, kStreamCount> over;  // each stream's last action that the host knows to be over
  over.fill(-1);
  over[static_cast<int>(StreamKind::host)] = INT32_MAX;
  for (auto index = static_cast<int>(program.actions.size()); index-- > 0;) {
    const Action& action = program.actions[index];
    const bool is_over = index <= over[static_cast<int>(action.stream)];
    if (action.stream == StreamKind::compute && !action.waits.empty()) return is_over;
    for (const ActionRef& wait : action.waits) {
      if (!is_over || wait.program != number || wait.action > index) continue;
      int& last = over[static_cast<int>(program.actions[wait.action].stream)];
      last = std::max(last, wait.action);
    }
  }
  return true;
}

}  // namespace

Dispatcher::Dispatcher(Device& device, const std::vector<Program>& programs, bool has_side_stream,
                       std::optional<uint64_t> disturbance_seed)
    : programs_(programs), meter_(device), threads_(kStreamCount, disturbance_seed) {
  streams_[static_cast<int>(StreamKind::compute)] = device.create_stream(StreamKind::compute);
  if (has_side_stream)
    streams_[static_cast<int>(StreamKind::side_compute)] = device.create_stream(StreamKind::side_compute);
  for (const Program& program : programs) add_track(device, program);
}

void Dispatcher::add_track(Device& device, const Program& program) {
  Track& track = tracks_.emplace_back();
  track.latest.resize(program.actions.size());
  track.sees_last_wait = host_sees_last_wait(program, static_cast<int>(tracks_.size()) - 1);
  bool* next_waits = &track.first_waits;
  for (int index = 0; index < std::ssize(program.actions); ++index) {
    const Action& action = program.actions[index];
    track.lanes[lane_of(action.stream)].actions.push_back(index);
    track.uses_threads =
        track.uses_threads || (is_host_thread(action.stream) && action.kind != ActionKind::snapshot);
    if (cause_of(action.stream) == WaitCause::disk) track.last_cause = WaitCause::disk;
    if (communicates(action.stream) && track.last_cause != WaitCause::disk)
      track.last_cause = WaitCause::ranks;
    if (action.stream == StreamKind::host) track.barriers.push_back(index);
    if (!is_device_queue(action.stream)) continue;

    if (action.signals) track.latest[index].event = device.create_event(Timing::untimed);
    auto& queue = streams_[static_cast<int>(action.stream)];
    if (!queue)
      queue = device.create_stream(action.stream == StreamKind::device_update ? StreamKind::compute
                                                                              : action.stream);
    if (action.stream != StreamKind::compute || !trains(program.kind)) continue;
    *next_waits = may_idle_before(action, programs_);
    next_waits = &track.latest[index].next_waits;
  }
  // At the end, compute waits for the last stores to be given slots, and for the other ranks' results.
  track.waits_at_end = track.uses_threads || track.last_cause == WaitCause::ranks;
  if (trains(program.kind)) *next_waits = track.waits_at_end;
  track.barriers.push_back(INT32_MAX);
}

WaitSeconds Dispatcher::run(int program, const std::function<void(const Action&)>& issue) {
  Track& track = tracks_[program];
  for (Lane& lane : track.lanes) lane.issued = 0;
  if (track.first_waits) meter_.open(stream(StreamKind::compute));

  auto barrier = track.barriers.begin();
  for (size_t left = track.latest.size(); left > 0;) {
    const size_t before = left;
    const uint64_t finished = threads_.finished();
    bool has_earlier = false;  // than the barrier, in another lane
    for (Lane& lane : std::span(track.lanes).subspan(kMainLane + 1)) {
      for (; lane.next() < *barrier && is_ready(program, lane); --left) issue_next(program, lane, issue);
      has_earlier = has_earlier || lane.next() < *barrier;
    }
    // One at a time, since queueing compute can block.
    Lane& lane = track.lanes[kMainLane];
    const bool at_barrier = lane.next() == *barrier;
    if (lane.issued < lane.actions.size() && !(at_barrier && has_earlier) && is_ready(program, lane)) {
      issue_next(program, lane, issue);
      --left;
      if (at_barrier) ++barrier;
    }
    if (left == before) threads_.wait_for_more_than(finished);
  }
  if (!trains(programs_[program].kind)) return {};
  if (track.waits_at_end) meter_.close(stream(StreamKind::compute), track.last_cause);
  if (track.waits_at_end || !track.sees_last_wait) meter_.synchronize();
  return meter_.take();
}

// A wait for a later action, or for one of another program, is for an earlier run, and so has been issued.
bool Dispatcher::is_ready(int program, Lane& lane) {
  const int index = lane.next();
  const Action& action = action_at({program, index});
  for (const ActionRef& wait : action.waits) {
    const StreamKind other = action_at(wait).stream;
    const bool is_unissued = wait.program == program && wait.action < index &&
                             wait.action >= tracks_[program].lanes[lane_of(other)].next();
    if (is_unissued ||
        (is_host_thread(other) && !is_host_thread(action.stream) && !threads_.reached(latest(wait).ticket))) {
      lane.held_by = wait;
      return false;
    }
  }
  return true;
}

void Dispatcher::issue_next(int program, Lane& lane, const std::function<void(const Action&)>& issue) {
  const ActionRef ref = {program, lane.actions[lane.issued++]};
  const std::optional<ActionRef> held_by = std::exchange(lane.held_by, {});
  const Action& action = action_at(ref);
  Latest& own = latest(ref);
  if (is_host_thread(action.stream)) {
    await_on_thread(action, own);
    issue(action);
    own.ticket = posted_;
    return;
  }

  own.cause = cause_of(action.stream);
  for (const ActionRef& wait : action.waits) {
    const StreamKind other = action_at(wait).stream;
    if (is_host_thread(other)) continue;
    if (cause_of(other) == WaitCause::ranks) own.cause = WaitCause::ranks;
    if (action.stream == StreamKind::host) {
      latest(wait).event->synchronize();
    } else {
      stream(action.stream).wait(*latest(wait).event);
    }
  }
  if (action.stream == StreamKind::host) return issue(action);
  if (held_by) own.cause = latest(*held_by).cause;

  Stream& queue = stream(action.stream);
  const bool is_metered = action.stream == StreamKind::compute && trains(programs_[program].kind);
  if (is_metered && may_idle_before(action, programs_)) meter_.close(queue, own.cause);
  if (watcher_ != nullptr) watcher_->starts(action, queue);
  issue(action);
  if (watcher_ != nullptr) watcher_->ends(action, queue);
  if (own.next_waits) meter_.open(queue);
  if (action.signals) queue.record(*own.event);
}

// The thread looks at the events later, but before they are recorded again: their actions conflict with this
// one, so their next runs are held back until it is over.
void Dispatcher::await_on_thread(const Action& action, Latest& own) {
  std::vector<Event*> events;
  std::vector<offload::HostThreads::Ticket> tickets;
  for (const ActionRef& wait : action.waits) {
    if (is_host_thread(action_at(wait).stream)) {
      tickets.push_back(latest(wait).ticket);
    } else {
      events.push_back(latest(wait).event.get());
    }
  }
  threads_.post(static_cast<int>(action.stream), [this, &own, stream = action.stream,
                                                  events = std::move(events), tickets = std::move(tickets)] {
    for (Event* event : events) event->synchronize();
    own.cause = cause_of(stream);
    for (const offload::HostThreads::Ticket& ticket : tickets) {
      if (threads_.reached(ticket)) continue;
      // An update waits for no other thread, and a transfer is late for the disk anyway.
      own.cause = WaitCause::disk;
      if (ticket.thread == static_cast<int>(StreamKind::snapshot)) own.cause = WaitCause::checkpoint;
      threads_.wait(ticket);
    }
  });
}

void Dispatcher::post(const Action& action, std::function<void()> work) {
  if (watcher_ != nullptr) {
    work = [watcher = watcher_, &action, timed = std::move(work)] {
      const ActionWatcher::Time start = std::chrono::steady_clock::now();
      timed();
      watcher->ran(action, start, std::chrono::steady_clock::now());
    };
  }
  posted_ = threads_.post(static_cast<int>(action.stream), std::move(work));
}

void Dispatcher::synchronize() {
  threads_.wait_for_all();
  for (const auto& queue : streams_) {
    if (queue) queue->synchronize();
  }
}

}  // namespace strata::engine
