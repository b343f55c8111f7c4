// A thread keeps a packed block of b in its caches, and passes strips of a through it.
//
// oneDNN is not used for this because it has no bf16 products for AVX2 or NEON, cannot even out unequal
// cores, and is no faster at training shapes: benchmarks/cpu_kernels shows both side by side.

#include "core/cpu/product.h"

#include <unistd.h>

#include <memory>

#include "core/cpu/product_schedule.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/product.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/amx_strips-inl.h"
#include "core/cpu/vector_strips-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {
namespace {

// Between stages, the sums of a bf16 result lie in scratch. This limits the size of a task.
constexpr int64_t kMostPartialSums = 1024 * kMostColumns;

int64_t thread_bytes(DType result) {
  const int64_t sums = result == DType::f32 ? 0 : kMostPartialSums;
  return static_cast<int64_t>(sizeof(ThreadMemory) + sums * sizeof(float));
}

Product part_of(Product p, int64_t top, int64_t rows, int64_t left, int64_t columns) {
  p.a = factor_part(p.a, p.a_transposed, top, rows, 0, p.depth());
  p.b = factor_part(p.b, !p.b_transposed, left, columns, 0, p.depth());
  p.quantized_b = p.b_transposed ? p.quantized_b.moved(left, 0) : p.quantized_b.moved(0, left);
  if (!p.bias.empty()) p.bias = p.bias.slice_columns(left, columns);
  if (!p.addend.empty()) p.addend = p.addend.slice_rows(top, rows).slice_columns(left, columns);
  if (top > 0 || left > 0) p.upcoming = {};
  p.c = p.c.slice_rows(top, rows).slice_columns(left, columns);
  return p;
}

template <typename Strips>
Extent largest_task(const Product& p, bool sums_in_scratch) {
  // The block of b gets a little over half of the cache. Not every system tells its size.
  static const int64_t cache_bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
  const int64_t block_bytes = (cache_bytes > 0 ? cache_bytes : int64_t{1} << 19) * 9 / 16;
  // A wider one packs each strip less often, which a single strip has no use for.
  const int64_t columns =
      Strips::kFetchesBlock && p.c.rows > kStripRows
          ? kMostColumns
          : std::clamp(block_bytes / (kStageWords * size_of(DType::f32)), Strips::kColumnUnit, kMostColumns);
  return {sums_in_scratch ? kMostPartialSums / columns / kStripRows * kStripRows : p.c.rows, columns};
}

// A product cut into tasks, which are rectangles of c.
template <typename Strips>
class SharedProduct {
 public:
  SharedProduct(const Product& product, const Workers& workers)
      : p_(product),
        workers_(workers),
        threads_(p_.c.elements() * p_.depth() < kSmallestShared ? 1 : workers.threads()),
        stages_(Stages(p_, Strips::kPerWord).count()),
        sums_in_scratch_(p_.c.dtype != DType::f32 && stages_ > 1),
        size_(choose_task_size({p_.c.rows, p_.c.columns}, {kStripRows, Strips::kColumnUnit},
                               largest_task<Strips>(p_, sums_in_scratch_), threads_)),
        across_(divide_up(p_.c.columns, size_.columns)) {}

  void run() const {
    for (int thread = 0; thread < workers_.threads(); ++thread) std::construct_at(&memory_of(thread).queue);
    const int64_t tasks = across_ * divide_up(p_.c.rows, size_.rows);

    // The tasks after the last are to help the threads that are still busy.
    workers_.for_each_task(tasks + threads_ - 1, [&](int64_t task, int thread) {
      if (task < tasks) return compute({.task = task, .owner = thread, .rows = part(task).c.rows}, thread);
      for (int other = 1; other < threads_; ++other) {
        StripQueue& busy = memory_of((thread + other) % threads_).queue;
        while (const std::optional<Assignment> stolen = busy.steal()) compute(*stolen, thread);
      }
    });
  }

 private:
  static constexpr int64_t kSmallestShared = int64_t{1} << 20;  // multiply-adds

  ThreadMemory& memory_of(int thread) const {
    return *reinterpret_cast<ThreadMemory*>(workers_.scratch<std::byte>() +
                                            thread * thread_bytes(p_.c.dtype));
  }

  Product part(int64_t task) const {
    const int64_t top = task / across_ * size_.rows, left = task % across_ * size_.columns;
    return part_of(p_, top, std::min(size_.rows, p_.c.rows - top), left,
                   std::min(size_.columns, p_.c.columns - left));
  }

  // Rows are stolen only once every task has begun, so the owner has no other use for its scratch sums.
  void compute(const Assignment& assignment, int thread) const {
    const Product p = part(assignment.task);
    auto* scratch = reinterpret_cast<std::byte*>(&memory_of(assignment.owner) + 1);
    const Tensor partial =
        sums_in_scratch_ ? Tensor::matrix(scratch, DType::f32, p.c.rows, p.c.columns) : p.c;
    ThreadMemory& memory = memory_of(thread);
    memory.queue.assign(assignment, stages_);
    Strips(p, partial, memory).run(memory.queue);
  }

  const Product& p_;
  const Workers& workers_;
  int threads_;
  int64_t stages_;
  bool sums_in_scratch_;
  Extent size_;
  int64_t across_;
};

void multiply_packed(const Product& p, const Workers& workers) {
  if (p.c.empty()) return;
#if HWY_TARGET == HWY_AVX3
  if (p.a.stored.dtype == DType::bf16 && p.depth() > 0 && workers.bf16_products() == Bf16Products::amx)
    return SharedProduct<amx::Strips>(p, workers).run();
#endif
  with_format(p.a.stored.dtype, workers.bf16_products(), [&]<typename Format, typename T>(Format, T) {
    SharedProduct<VectorStrips<Format, T>>(p, workers).run();
  });
}

}  // namespace
}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strata::cpu {

HWY_EXPORT(multiply_packed);
HWY_EXPORT(thread_bytes);

void multiply(const Product& product, const Workers& workers) {
  HWY_DYNAMIC_DISPATCH(multiply_packed)(product, workers);
}

int64_t product_scratch_bytes(DType result, int threads) {
  return threads * HWY_DYNAMIC_DISPATCH(thread_bytes)(result);
}

}  // namespace strata::cpu
#endif
