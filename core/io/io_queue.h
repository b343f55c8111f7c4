#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/io/backend.h"
#include "core/io/io_engine.h"
#include "core/io/io_request.h"
#include "core/io/system_calls.h"

namespace strata {

// Such as "io_uring is not available (...)", or "" if the system allows the engine.
std::string why_unavailable(IoEngine engine);

struct IoFailure {
  size_t request = 0;
  int error = 0;  // an errno; ENODATA where the file ended, or transfers stopped making progress

  std::string cause() const;
};

// Keeps many transfers in flight for one thread at a time, which sleeps while it waits.
class IoQueue {
 public:
  // Work to overlap with the transfers, such as checksums. Each gets a request's index, on the calling
  // thread.
  struct Hooks {
    std::function<void(size_t)> started;
    std::function<void(size_t)> finished;  // in any order
  };

  // Takes the first engine that the system allows, from `first` on. `calls` may be null.
  explicit IoQueue(IoEngine first = IoEngine::io_uring, int depth = 32, SystemCalls* calls = nullptr);

  IoEngine engine() const { return engine_; }
  // Why earlier engines were passed over. Empty if none was.
  const std::string& refusals() const { return refusals_; }

  // Does all requests, in any order, and resumes short transfers. It starts no more after a failure, or after
  // a hook has thrown. However it ends, nothing is left in flight.
  [[nodiscard]] std::optional<IoFailure> run(std::span<const IoRequest> requests, const Hooks& hooks = {});

 private:
  struct Entry {
    size_t request = 0;
    int64_t done_bytes = 0;     // whole blocks
    int64_t allowed_bytes = 0;  // of the attempt in flight
    int stalls = 0;             // attempts in a row that moved less than a block
    io::Patience patience;
  };

  void fill();
  void attempt(int slot);
  void settle(io::Outcome outcome);
  void fail(int slot, int error);
  void drain();

  SystemCalls& calls_;
  IoEngine engine_;
  std::string refusals_;
  std::unique_ptr<io::Backend> backend_;
  std::vector<Entry> slots_;
  std::vector<int> free_slots_;
  std::vector<io::Outcome> outcomes_;

  // Of the current run:
  std::span<const IoRequest> requests_;
  size_t next_ = 0;
  int in_flight_ = 0;
  std::vector<size_t> finished_;
  std::optional<IoFailure> failure_;
};

}  // namespace strata
