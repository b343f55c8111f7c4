#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

namespace strata::offload {

// Threads that each work through a queue of their own, and can wait for each other. Once a job has thrown,
// the others are counted off unrun, and whoever asks or waits gets that exception.
class HostThreads {
 public:
  // The moment one thread has finished its first `count` jobs.
  struct Ticket {
    int thread = 0;
    uint64_t count = 0;
  };

  // A thread starts with its first job. With a seed, which is for tests, jobs start after random pauses.
  HostThreads(int threads, std::optional<uint64_t> disturbance_seed);
  HostThreads(const HostThreads&) = delete;
  HostThreads& operator=(const HostThreads&) = delete;
  ~HostThreads();  // drops the jobs that have not begun

  // Never blocks. One thread makes all calls.
  Ticket post(int thread, std::function<void()> job);

  bool reached(Ticket ticket);
  void wait(Ticket ticket);
  void wait_for_all();

  // How many jobs are over, and a sleep until more are.
  uint64_t finished();
  void wait_for_more_than(uint64_t finished);

 private:
  struct Queue {
    std::deque<std::function<void()>> jobs;
    uint64_t posted = 0, finished = 0;
    std::condition_variable has_work, advanced;
    std::thread thread;
  };

  void serve(int number);
  void throw_if_failed() const;

  std::optional<uint64_t> disturbance_seed_;
  std::mutex mutex_;
  std::vector<Queue> queues_;
  uint64_t finished_ = 0;
  std::condition_variable any_advanced_;
  std::exception_ptr failure_;
  bool closing_ = false;
};

}  // namespace strata::offload
