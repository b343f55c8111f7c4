#include "core/cuda/nccl/watchdog.h"

#include <condition_variable>
#include <utility>

namespace strata::cuda {
namespace {

constexpr int kEvents = 256;
constexpr std::chrono::milliseconds kPeriod{20};

bool reached(const CudaEvent& event) {
  const cudaError_t status = cudaEventQuery(event.handle());
  if (status != cudaErrorNotReady) check(status, "work on the GPU");
  return status == cudaSuccess;
}

}  // namespace

Watchdog::Watchdog(const Gpu& gpu, Connection& connection, Failure& failure, double timeout_seconds)
    : gpu_(gpu), connection_(connection), failure_(failure), timeout_seconds_(timeout_seconds) {
  for (int i = 0; i < kEvents; ++i)
    spare_events_.push_back(std::make_unique<CudaEvent>(gpu, failure, Timing::untimed));
  thread_ = std::jthread([this](const std::stop_token& stop) { patrol(stop); });
}

void Watchdog::watch(std::string what, Stream& stream) {
  std::unique_ptr<CudaEvent> end = take_event();
  stream.record(*end);  // without the lock, since a full queue blocks this call
  const std::lock_guard lock(mutex_);
  if (watched_.empty()) last_progress_ = Clock::now();
  watched_.push_back({std::move(end), std::move(what)});
}

// With none to spare, the newest collective gives up its event: the next one ends after it anyway.
std::unique_ptr<CudaEvent> Watchdog::take_event() {
  const std::lock_guard lock(mutex_);
  std::unique_ptr<CudaEvent> event;
  if (spare_events_.empty()) {
    event = std::move(watched_.back().end);
    watched_.pop_back();
  } else {
    event = std::move(spare_events_.back());
    spare_events_.pop_back();
  }
  return event;
}

void Watchdog::patrol(const std::stop_token& stop) {
  try {
    make_current(gpu_);
    std::unique_lock lock(mutex_);
    std::condition_variable_any stopped;
    while (!stopped.wait_for(lock, stop, kPeriod, [&] { return stop.stop_requested(); })) inspect();
  } catch (const Error& error) {
    failure_.set(error.what());
    connection_.abort();
  }
}

void Watchdog::inspect() {
  // Before any call of CUDA, which can block while another connection's abort waits for this one's kernels.
  failure_.throw_if_happened();
  while (!watched_.empty() && reached(*watched_.front().end)) {
    spare_events_.push_back(std::move(watched_.front().end));
    watched_.pop_front();
    last_progress_ = Clock::now();
  }
  const std::string_view what = watched_.empty() ? std::string_view("the background") : watched_.front().what;
  connection_.settled(what);
  if (!watched_.empty() &&
      std::chrono::duration<double>(Clock::now() - last_progress_).count() > timeout_seconds_) {
    connection_.time_out(what);
  }
}

}  // namespace strata::cuda
