#include "offload/host_threads.h"

#include <chrono>

#include "core/error.h"
#include "core/random.h"

namespace strata::offload {

HostThreads::HostThreads(int threads, std::optional<uint64_t> disturbance_seed)
    : disturbance_seed_(disturbance_seed), queues_(threads) {}

HostThreads::~HostThreads() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
    if (!failure_) failure_ = std::make_exception_ptr(Error("The job has ended."));
  }
  for (Queue& queue : queues_) queue.has_work.notify_one();
  for (Queue& queue : queues_) {
    if (queue.thread.joinable()) queue.thread.join();
  }
}

HostThreads::Ticket HostThreads::post(int thread, std::function<void()> job) {
  Queue& queue = queues_[thread];
  if (!queue.thread.joinable()) queue.thread = std::thread([this, thread] { serve(thread); });
  const std::lock_guard lock(mutex_);
  queue.jobs.push_back(std::move(job));
  queue.has_work.notify_one();
  return {thread, ++queue.posted};
}

bool HostThreads::reached(Ticket ticket) {
  const std::lock_guard lock(mutex_);
  throw_if_failed();
  return queues_[ticket.thread].finished >= ticket.count;
}

void HostThreads::wait(Ticket ticket) {
  std::unique_lock lock(mutex_);
  Queue& queue = queues_[ticket.thread];
  queue.advanced.wait(lock, [&] { return queue.finished >= ticket.count; });
  throw_if_failed();
}

void HostThreads::wait_for_all() {
  std::unique_lock lock(mutex_);
  for (Queue& queue : queues_) queue.advanced.wait(lock, [&] { return queue.finished == queue.posted; });
  throw_if_failed();
}

uint64_t HostThreads::finished() {
  const std::lock_guard lock(mutex_);
  return finished_;
}

void HostThreads::wait_for_more_than(uint64_t finished) {
  std::unique_lock lock(mutex_);
  any_advanced_.wait(lock, [&] { return finished_ > finished; });
  throw_if_failed();
}

void HostThreads::throw_if_failed() const {
  if (failure_) std::rethrow_exception(failure_);
}

void HostThreads::serve(int number) {
  Queue& queue = queues_[number];
  std::unique_lock lock(mutex_);
  while (true) {
    queue.has_work.wait(lock, [&] { return closing_ || !queue.jobs.empty(); });
    if (queue.jobs.empty()) return;
    const std::function<void()> job = std::move(queue.jobs.front());
    queue.jobs.pop_front();
    if (!failure_) {
      const uint64_t bits = disturbance_seed_ ? random_bits(*disturbance_seed_ + number, queue.finished) : 1;
      lock.unlock();
      std::exception_ptr failure;
      try {
        if (bits % 16 == 0)
          std::this_thread::sleep_for(
              std::chrono::microseconds((bits >> 8) % (bits % 128 == 0 ? 3000 : 200)));
        job();
      } catch (...) {
        failure = std::current_exception();
      }
      lock.lock();
      if (!failure_) failure_ = failure;
    }
    ++queue.finished;
    ++finished_;
    queue.advanced.notify_all();
    any_advanced_.notify_all();
  }
}

}  // namespace strata::offload
