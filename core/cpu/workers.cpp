#include "core/cpu/workers.h"

#include <omp.h>

#ifdef __SSE__
#include <pmmintrin.h>
#endif

namespace strata::cpu {
namespace {

// Sets the calling thread's treatment of denormal numbers until the end of the scope.
class DenormalScope {
 public:
#ifdef __SSE__
  explicit DenormalScope(Denormals denormals) {
    if (denormals == Denormals::may_flush) _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
  }
  ~DenormalScope() {
    _mm_setcsr(saved_);
  }

 private:
  unsigned saved_ = _mm_getcsr();
#else
  explicit DenormalScope(Denormals) {}
#endif
};

}  // namespace

Workers::Workers(int threads, std::span<std::byte> scratch, Denormals denormals)
    : threads_(threads), scratch_(scratch.data()), denormals_(denormals) {
  const uintptr_t gap = -reinterpret_cast<uintptr_t>(scratch_) % kCacheLineBytes;
  if (gap < scratch.size()) scratch_ += gap;
}

void Workers::run(int64_t tasks, const void* body, void (*call)(const void*, int64_t, int)) const {
  const auto run_task = [&](int64_t task, int thread) {
    const DenormalScope scope(denormals_);
    call(body, task, thread);
  };
  if (tasks <= 1 || threads_ == 1) {
    for (int64_t task = 0; task < tasks; ++task) run_task(task, 0);
    return;
  }
  // The team always has the same size, because OpenMP ends the threads that a smaller one leaves out.
#pragma omp parallel for schedule(dynamic) num_threads(threads_)
  for (int64_t task = 0; task < tasks; ++task) run_task(task, omp_get_thread_num());
}

}  // namespace strata::cpu
