#include "core/cpu/workers.h"

#include <omp.h>

namespace strata::cpu {

Workers::Workers(int threads, std::span<std::byte> scratch) : threads_(threads), scratch_(scratch.data()) {
  const uintptr_t gap = -reinterpret_cast<uintptr_t>(scratch_) % kCacheLineBytes;
  if (gap < scratch.size()) scratch_ += gap;
}

void Workers::run(int64_t tasks, const void* body, void (*call)(const void*, int64_t, int)) const {
  if (tasks <= 1 || threads_ == 1) {
    for (int64_t task = 0; task < tasks; ++task) call(body, task, 0);
    return;
  }
  // The team always has the same size, because OpenMP ends the threads that a smaller one leaves out.
#pragma omp parallel for schedule(dynamic) num_threads(threads_)
  for (int64_t task = 0; task < tasks; ++task) call(body, task, omp_get_thread_num());
}

}  // namespace strata::cpu
