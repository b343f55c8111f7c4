#include <cmath>

#include "core/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/cross_entropy.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {
namespace {

// Partial sums cover this many classes, so that a large vocabulary loses no precision.
constexpr int64_t kClassesPerSum = 64 * kLanes;

float to_float(float value) {
  return value;
}

float to_float(Bf16 value) {
  return bf16_to_float(value);
}

template <typename T>
float largest_of(const T* logits, int64_t classes) {
  const Vector lowest = broadcast(-kInfinity);
  Vector largest = lowest;
  for_each_vector(classes, [&](int64_t i, int64_t n) STRATA_INLINE {
    largest = hn::Max(largest, first_lanes(load(logits + i, n), n, lowest));
  });
  return hn::GetLane(hn::MaxOfLanes(kFloats, largest));
}

// With `keep`, the exponentials replace the logits. This pass is bound by arithmetic, so it fetches
// `next_row`.
template <typename T>
double sum_of_exponentials(T* logits, int64_t classes, float largest, bool keep, const T* next_row) {
  double total = 0;
  for (int64_t first = 0; first < classes; first += kClassesPerSum) {
    Vector sum = zeros();
    for_each_vector(std::min(kClassesPerSum, classes - first), [&](int64_t i, int64_t n) STRATA_INLINE {
      prefetch_far(next_row + first + i);
      const Vector term = exponential(load(logits + first + i, n) - broadcast(largest));
      if (keep) store(term, logits + first + i, n);
      sum = sum + first_lanes(term, n, zeros());
    });
    total += sum_of(sum);
  }
  return total;
}

template <typename T>
float row_loss(const ops::CrossEntropy& op, T* logits, int32_t target) {
  const int64_t classes = op.classes;
  if (target == kNoTarget) {
    if (op.backward) std::fill_n(logits, op.logits.columns, T{});
    return 0;
  }
  constexpr bool can_hold_exponentials = std::is_same_v<T, float>;
  const float largest = largest_of(logits, classes);
  const double target_margin = static_cast<double>(to_float(logits[target])) - largest;
  const double total = sum_of_exponentials(logits, classes, largest, op.backward && can_hold_exponentials,
                                           logits + op.logits.stride);
  const double loss = std::log(total) - target_margin;

  if (op.backward) {
    const Vector factor = broadcast(static_cast<float>(op.gradient_scale / total));
    for_each_vector(classes, [&](int64_t i, int64_t n) STRATA_INLINE {
      const Vector held = load(logits + i, n);
      store(factor * (can_hold_exponentials ? held : exponential(held - broadcast(largest))), logits + i, n);
    });
    store(broadcast(static_cast<float>(op.gradient_scale * std::expm1(-loss))), logits + target, 1);
    std::fill(logits + classes, logits + op.logits.columns, T{});
  }
  return static_cast<float>(loss);
}

void cross_entropy(const ops::CrossEntropy& op, const Workers& workers) {
  constexpr int64_t kRowsPerTask = 8;  // of a real vocabulary, so that most next rows are the same thread's
  with_type(op.logits.dtype, [&]<typename T>(T) {
    workers.for_each_range(op.logits.rows, op.logits.columns / kRowsPerTask, [&](int64_t first, int64_t end) {
      for (int64_t t = first; t < end; ++t) {
        op.losses.as<float>()[t] = row_loss(op, row_of<T>(op.logits, t), op.targets.as<int32_t>()[t]);
      }
    });
  });
}

}  // namespace
}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strata::cpu {

HWY_EXPORT(cross_entropy);

void run(const ops::CrossEntropy& op, const Workers& workers) {
  HWY_DYNAMIC_DISPATCH(cross_entropy)(op, workers);
}

}  // namespace strata::cpu
#endif
