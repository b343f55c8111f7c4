#include "tests/emulator/streams.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "core/random.h"
#include "tests/emulator/fault.h"

namespace strata::emulator {
namespace {

int64_t entry(const Clock& clock, size_t stream) {
  return stream < clock.size() ? clock[stream] : 0;
}

void join(Clock& clock, const Clock& other) {
  clock.resize(std::max(clock.size(), other.size()));
  for (size_t i = 0; i < other.size(); ++i) clock[i] = std::max(clock[i], other[i]);
}

bool covers(const Clock& clock, const Clock& point) {
  for (size_t i = 0; i < point.size(); ++i) {
    if (entry(clock, i) < point[i]) return false;
  }
  return true;
}

const char* verb(const Access& access) {
  return access.writes ? "writes" : "reads";
}

}  // namespace

void Streams::restart(uint64_t seed) {
  seed_ = seed;
  draws_ = 0;
  host_ = done_ = end_of_all();
  for (Stream& stream : streams_) {
    stream.queue.clear();
    stream.unseen.clear();
  }
}

cudaStream_t Streams::create() {
  const char* setting = std::getenv("CUDA_DEVICE_MAX_CONNECTIONS");
  const int64_t queues = setting == nullptr ? 8 : std::strtol(setting, nullptr, 10);
  require(
      std::ranges::count_if(streams_, &Stream::open) < queues,
      "more than {} streams share hardware queues, and stall each other; raise CUDA_DEVICE_MAX_CONNECTIONS",
      queues);

  // Reusing entries keeps the clocks short.
  auto stream = std::find_if(streams_.begin(), streams_.end(),
                             [&](const Stream& old) { return !old.open && covers(host_, old.clock); });
  if (stream == streams_.end()) {
    const size_t index = streams_.size();
    streams_.push_back({.index = index, .clock = Clock(index + 1)});
    done_.resize(index + 1);
    stream = streams_.end() - 1;
  }
  stream->open = true;
  return reinterpret_cast<cudaStream_t>(&*stream);
}

void Streams::destroy(cudaStream_t handle) {
  stream_of(handle).open = false;
}

Streams::Stream& Streams::stream_of(cudaStream_t handle) {
  for (Stream& stream : streams_) {
    if (stream.open && reinterpret_cast<cudaStream_t>(&stream) == handle) return stream;
  }
  throw Fault(cudaErrorInvalidResourceHandle, "{}",
              handle == nullptr ? "stream 0 is not ordered with the others; use a named stream"
                                : "the stream does not exist");
}

void Streams::enqueue(cudaStream_t handle, Operation operation) {
  Stream& stream = stream_of(handle);
  require_ordered(stream, operation);
  stream.queue.push_back({stream.clock, std::move(operation.run)});
  const int64_t number = ++stream.clock[stream.index];
  stream.unseen.push_back({number, std::move(operation.name), std::move(operation.accesses)});
  if (operation.awaited_elsewhere) join(awaited_elsewhere_, stream.clock);

  if (seed_ == 0 || random_below(4) != 0) return;
  for (uint64_t burst = random_below(4 * streams_.size()); burst > 0; --burst) {
    advance(streams_[random_below(streams_.size())]);
  }
}

void Streams::require_ordered(const Stream& stream, const Operation& operation) const {
  for (const Stream& other : streams_) {
    const int64_t ordered = entry(stream.clock, other.index);
    for (auto past = other.unseen.rbegin(); past != other.unseen.rend() && past->number > ordered; ++past) {
      for (const Access& ours : operation.accesses) {
        for (const Access& theirs : past->accesses) {
          if (!(ours.writes || theirs.writes) || !overlap(ours, theirs)) continue;
          throw Fault(cudaErrorLaunchFailure,
                      "missing stream wait: stream {} {} {}, unordered with {} on stream {}, which {} {}",
                      stream.index, verb(ours), describe(ours), past->name, other.index, verb(theirs),
                      describe(theirs));
        }
      }
    }
  }
}

void Streams::wait(cudaStream_t handle, const Clock& point) {
  join(stream_of(handle).clock, point);
}

Clock Streams::end_of(cudaStream_t handle) {
  return stream_of(handle).clock;
}

Clock Streams::end_of_all() const {
  Clock end;
  for (const Stream& stream : streams_) join(end, stream.clock);
  return end;
}

bool Streams::advance(Stream& stream) {
  if (stream.queue.empty() || !covers(done_, stream.queue.front().after)) return false;
  if (!stream.queue.front().run()) return false;
  stream.queue.pop_front();
  ++done_[stream.index];
  return true;
}

bool Streams::reach(const Clock& point) {
  Clock goal = point;
  join(goal, awaited_elsewhere_);
  for (bool moved = !streams_.empty(); moved;) {
    moved = false;
    const uint64_t first = random_below(streams_.size());
    for (size_t i = 0; i < streams_.size() && !moved; ++i) {
      Stream& stream = streams_[(first + i) % streams_.size()];
      moved = done_[stream.index] < entry(goal, stream.index) && advance(stream);
    }
  }
  if (!covers(done_, point)) return false;

  join(host_, point);
  for (Stream& stream : streams_) {
    const int64_t seen = entry(host_, stream.index);
    while (!stream.unseen.empty() && stream.unseen.front().number <= seen) stream.unseen.pop_front();
  }
  return true;
}

bool Streams::has_run(const Clock& point) const {
  return covers(done_, point);
}

bool Streams::host_has_seen(const Clock& point) const {
  return covers(host_, point);
}

void Streams::require_idle(const Access& range) const {
  for (const Stream& stream : streams_) {
    for (const Footprint& past : stream.unseen) {
      for (const Access& access : past.accesses) {
        require(!overlap(range, access), "the memory is busy: the host has not waited for {} on stream {}",
                past.name, stream.index);
      }
    }
  }
}

uint64_t Streams::random_below(uint64_t bound) {
  return random_bits(seed_, draws_++) % bound;
}

}  // namespace strata::emulator
