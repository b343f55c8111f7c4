#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace strata::cpu {

// A call to make for each task. `thread` is below the thread count, and no two running calls share one.
using TaskFunction = std::function<void(int64_t task, int thread)>;

// Threads that help the one that calls `run`. Unlike an OpenMP loop, `run` waits for tasks and not for
// threads: when another program holds a core, OpenMP's barriers make short kernels dozens of times slower.
class ThreadPool {
 public:
  explicit ThreadPool(int threads) : threads_(threads) {}
  ~ThreadPool();

  // Starts the tasks in order, and returns when all have ended.
  void run(int64_t tasks, const TaskFunction& function);

 private:
  void help(int thread);
  void take_tasks(int thread);
  void wake(std::condition_variable& sleepers);

  template <typename Condition>
  void wait_until(std::condition_variable& sleepers, const Condition& condition);

  int threads_;
  std::vector<std::thread> helpers_;  // started by the first run

  // Only a thread with an unfinished task reads these two.
  const TaskFunction* function_ = nullptr;
  int64_t tasks_ = 0;

  std::atomic<int64_t> unclaimed_ = 0;
  std::atomic<int64_t> unfinished_ = 0;
  std::atomic<bool> closing_ = false;
  std::mutex mutex_;
  std::condition_variable has_tasks_, all_finished_;
};

}  // namespace strata::cpu
