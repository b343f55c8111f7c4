#include "benchmarks/cpu_kernels_limits.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "benchmarks/cpu_kernels_limits.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {
namespace {

// `sink` keeps the compiler from knowing the operands or dropping the result.
template <typename Format>
int64_t multiply_add_in(volatile float& sink) {
  constexpr int kSums = kHas32Registers ? 24 : 12;
  constexpr int64_t kSteps = 1 << 20;
  const Vector factor = broadcast(sink);
  Tile<kSums / 4, 4> tile;
  tile.for_each([&](Vector& sum, int64_t, int64_t) STRATA_INLINE { sum = broadcast(sink); });
  for (int64_t step = 0; step < kSteps; ++step) {
    tile.for_each([&](Vector& sum, int64_t, int64_t)
                      STRATA_INLINE { Format::multiply_add(factor, factor, sum); });
  }
  tile.for_each([&](Vector& sum, int64_t, int64_t) STRATA_INLINE { sink = sum_of(sum); });
  return 2 * kSteps * kSums * kLanes * Format::kPerWord;
}

int64_t multiply_add(DType dtype, Bf16Products products, volatile float& sink) {
  return with_format(dtype, products,
                     [&]<typename Format>(Format, auto) { return multiply_add_in<Format>(sink); });
}

void add(const float* x, float* y, int64_t count) {
  add_to(x, y, count);
}

}  // namespace
}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strata {
namespace cpu {

HWY_EXPORT(multiply_add);
HWY_EXPORT(add);

}  // namespace cpu

double run_multiply_adds(DType dtype, int threads) {
  using namespace cpu;
  int64_t operations = 0;
#pragma omp parallel num_threads(threads) reduction(+ : operations)
  {
    volatile float sink = 0.3F;
    operations += HWY_DYNAMIC_DISPATCH(multiply_add)(dtype, best_bf16_products(), sink);
  }
  return static_cast<double>(operations);
}

void add_arrays(const float* x, float* y, int64_t count, int threads) {
  using namespace cpu;
#pragma omp parallel for num_threads(threads)
  for (int64_t part = 0; part < threads; ++part) {
    const int64_t first = count * part / threads, end = count * (part + 1) / threads;
    HWY_DYNAMIC_DISPATCH(add)(x + first, y + first, end - first);
  }
}

}  // namespace strata
#endif
