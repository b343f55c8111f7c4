#pragma once

#include <mutex>
#include <optional>
#include <string>

#include "core/error.h"

namespace strata::cuda {

// A failure of a device that CUDA does not know of: once a collective is aborted, its stream carries on with
// garbage. The first one is kept, for every later `synchronize` to throw. Any thread may use it.
class Failure {
 public:
  void set(const std::string& message) {
    const std::lock_guard lock(mutex_);
    if (!message_) message_ = message;
  }

  bool happened() const {
    const std::lock_guard lock(mutex_);
    return message_.has_value();
  }

  void throw_if_happened() const {
    const std::lock_guard lock(mutex_);
    if (message_) throw Error("{}", *message_);
  }

 private:
  mutable std::mutex mutex_;
  std::optional<std::string> message_;
};

}  // namespace strata::cuda
