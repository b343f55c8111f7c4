#include "core/cpu/workers.h"

#include "core/cpu/denormal_scope.h"

namespace strata::cpu {

Workers::Workers(int threads, ThreadPool& pool, std::span<std::byte> scratch, Denormals denormals,
                 Bf16Products bf16_products)
    : threads_(threads),
      pool_(pool),
      scratch_(scratch.data()),
      denormals_(denormals),
      bf16_products_(bf16_products) {
  const uintptr_t gap = -reinterpret_cast<uintptr_t>(scratch_) % kCacheLineBytes;
  if (gap < scratch.size()) scratch_ += gap;
}

void Workers::run(int64_t tasks, const TaskFunction& function) const {
  const auto run_task = [&](int64_t task, int thread) {
    const DenormalScope scope(denormals_);
    function(task, thread);
  };
  if (tasks <= 1 || threads_ == 1) {
    for (int64_t task = 0; task < tasks; ++task) run_task(task, 0);
  } else {
    pool_.run(tasks, std::cref(run_task));
  }
}

}  // namespace strata::cpu
