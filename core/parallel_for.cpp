#include "core/parallel_for.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace strata {

void parallel_for(int64_t count, int threads, const std::function<void(int64_t)>& body) {
  std::mutex mutex;
  std::exception_ptr failure;
  std::atomic<int64_t> next = 1;
  const auto run_from = [&](int64_t index) {
    try {
      for (; index < count; index = next++) body(index);
    } catch (...) {
      const std::lock_guard lock(mutex);
      if (!failure) failure = std::current_exception();
    }
  };
  std::vector<std::jthread> others;
  try {
    while (std::ssize(others) + 1 < std::min<int64_t>(threads, count))
      others.emplace_back([&] { run_from(next++); });
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): those that started do all the work
  }
  run_from(0);
  others.clear();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace strata
