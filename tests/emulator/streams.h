#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "tests/emulator/access.h"

namespace strata::emulator {

// A vector clock: for each stream, how many of its operations come before some point. Missing entries are 0.
using Clock = std::vector<int64_t>;

struct Operation {
  std::string name;
  std::vector<Access> accesses;
  std::function<bool()> run;  // false: not finished, call again
  bool awaited_elsewhere = false;
};

// Queues of operations. Races are found from the clocks when an operation is queued, so finding one does not
// depend on the order in which they happen to run. All host threads share one clock.
class Streams {
 public:
  // Drops queued work. See Settings::seed.
  void restart(uint64_t seed);

  cudaStream_t create();
  void destroy(cudaStream_t handle);

  void enqueue(cudaStream_t handle, Operation operation);
  void wait(cudaStream_t handle, const Clock& point);

  // The point after everything queued so far, on one stream or on all.
  Clock end_of(cudaStream_t handle);
  Clock end_of_all() const;

  // Runs what comes before `point`. True if that finished, and the host now knows it.
  bool reach(const Clock& point);
  bool has_run(const Clock& point) const;
  bool host_has_seen(const Clock& point) const;

  // A Fault if an operation that the host has not waited for touches `range`.
  void require_idle(const Access& range) const;

 private:
  struct Queued {
    Clock after;
    std::function<bool()> run;
  };
  struct Footprint {
    int64_t number = 0;  // in its stream, from 1
    std::string name;
    std::vector<Access> accesses;
  };
  struct Stream {
    size_t index = 0;
    bool open = false;
    Clock clock;
    std::deque<Queued> queue;
    std::deque<Footprint> unseen;  // operations that the host has not waited for
  };

  Stream& stream_of(cudaStream_t handle);
  void require_ordered(const Stream& stream, const Operation& operation) const;
  bool advance(Stream& stream);
  uint64_t random_below(uint64_t bound);

  std::deque<Stream> streams_;  // a handle is an address in here
  Clock done_;
  Clock host_;
  Clock awaited_elsewhere_;
  uint64_t seed_ = 0;
  uint64_t draws_ = 0;
};

}  // namespace strata::emulator
