#pragma once

// What each I/O engine offers to IoQueue, and how both treat a call that fails.

#include <cerrno>
#include <chrono>
#include <memory>
#include <system_error>
#include <thread>
#include <vector>

#include "core/io/io_request.h"

namespace strata::io {

struct Outcome {
  int slot = 0;
  int64_t result = 0;  // the bytes moved, or a negative errno
};

// Every attempt that is added comes back as one outcome, whatever fails. Used by one thread at a time.
class Backend {
 public:
  virtual ~Backend() = default;

  // `slot` is below the depth, and not in use.
  virtual void add(int slot, const IoRequest& attempt) = 0;
  // Starts what was added.
  virtual void start() = 0;
  // Sleeps until it can append `at_least` outcomes of started attempts, and appends all it has.
  virtual void collect(int at_least, std::vector<Outcome>& outcomes) = 0;
};

// Each throws std::system_error where the system refuses.
std::unique_ptr<Backend> open_io_uring(int depth);
std::unique_ptr<Backend> open_libaio(int depth);
std::unique_ptr<Backend> open_threads(int depth);

// For a call that sets an engine up, and gives a negative errno if it fails.
inline void throw_if_refused(int result) {
  if (result < 0) throw std::system_error(-result, std::generic_category());
}

// Decides whether a call that failed is worth another try: for about a second, if the cause can pass.
class Patience {
 public:
  // `error` is a negative errno. Sleeps before it answers yes, each time twice as long.
  bool waits_out(int error) {
    if (error == -EINTR) return true;
    if ((error != -EAGAIN && error != -EBUSY && error != -ENOMEM) || tries_ == kMostTries) return false;
    std::this_thread::sleep_for(std::chrono::microseconds(16 << tries_++));
    return true;
  }

 private:
  static constexpr int kMostTries = 16;
  int tries_ = 0;
};

}  // namespace strata::io
