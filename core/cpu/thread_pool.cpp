#include "core/cpu/thread_pool.h"

#include <chrono>
#include <system_error>

#include "core/error.h"

namespace strata::cpu {
namespace {

// Long enough to bridge the gap between two kernels, and short enough not to matter to other programs.
constexpr std::chrono::microseconds kLongestSpin{200};

}  // namespace

ThreadPool::~ThreadPool() {
  closing_ = true;
  wake(has_tasks_);
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::run(int64_t tasks, const TaskFunction& function) {
  for (int thread = static_cast<int>(helpers_.size()) + 1; thread < threads_; ++thread) {
    try {
      helpers_.emplace_back([this, thread] { help(thread); });
    } catch (const std::system_error& error) {
      throw Error("Cannot start thread {} of {}: {}. Ask for fewer threads.", thread + 1, threads_,
                  error.what());
    }
  }
  function_ = &function;
  tasks_ = tasks;
  unfinished_ = tasks;
  unclaimed_ = tasks;
  wake(has_tasks_);
  take_tasks(0);
  wait_until(all_finished_, [&] { return unfinished_ == 0; });
}

void ThreadPool::help(int thread) {
  while (!closing_) {
    take_tasks(thread);
    wait_until(has_tasks_, [&] { return unclaimed_ > 0 || closing_; });
  }
}

void ThreadPool::take_tasks(int thread) {
  for (int64_t left = unclaimed_; left > 0;) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    (*function_)(tasks_ - left, thread);
    if (--unfinished_ == 0) wake(all_finished_);
    left = unclaimed_;
  }
}

void ThreadPool::wake(std::condition_variable& sleepers) {
  const std::lock_guard lock(mutex_);  // so that no thread is between its last look and its sleep
  sleepers.notify_all();
}

template <typename Condition>
void ThreadPool::wait_until(std::condition_variable& sleepers, const Condition& condition) {
  const auto deadline = std::chrono::steady_clock::now() + kLongestSpin;
  while (std::chrono::steady_clock::now() < deadline) {
    if (condition()) return;
  }
  std::unique_lock lock(mutex_);
  sleepers.wait(lock, condition);
}

}  // namespace strata::cpu
