#pragma once

#include <chrono>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "core/cuda/cuda_stream.h"
#include "core/cuda/nccl/connection.h"

namespace strata::cuda {

// A thread that aborts a connection when NCCL reports an error, when its oldest collective has been the
// oldest for too long, or when the device fails for another reason. The thread that issues work cannot do
// this: it may be stuck in a launch, behind the very collective that hangs.
class Watchdog {
 public:
  Watchdog(const Gpu& gpu, Connection& connection, Failure& failure, double timeout_seconds);

  // Starts to watch what has just been put on `stream`.
  void watch(std::string what, Stream& stream);

 private:
  using Clock = std::chrono::steady_clock;

  struct Watched {
    std::unique_ptr<CudaEvent> end;
    std::string what;
  };

  std::unique_ptr<CudaEvent> take_event();
  void patrol(const std::stop_token& stop);
  void inspect();

  Gpu gpu_;
  Connection& connection_;
  Failure& failure_;
  double timeout_seconds_;

  std::mutex mutex_;
  std::vector<std::unique_ptr<CudaEvent>> spare_events_;
  std::deque<Watched> watched_;
  Clock::time_point last_progress_;
  std::jthread thread_;  // last, so that it ends before the rest
};

}  // namespace strata::cuda
