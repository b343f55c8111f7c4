#include <cmath>
#include <limits>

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

// The slope of the SoftCap that gave these logits, or 1 without a cap.
HWY_INLINE Vector cap_slope(Vector logits, float cap) {
  const Vector tanh = logits * broadcast(cap > 0 ? 1 / cap : 0);
  return hn::NegMulAdd(tanh, tanh, broadcast(1));
}

// The z-loss adds this multiple of each class's probability to its gradient.
double z_slope(float z_loss, float largest, double total) {
  return z_loss > 0 ? 2 * z_loss * (largest + std::log(total)) : 0;
}

// Before its weight and the cap. Its probability is exp(-loss).
double target_gradient(double loss, double slope) {
  return slope == 0 ? std::expm1(-loss) : std::expm1(-loss) + slope * std::exp(-loss);
}

template <typename T>
float row_loss(const ops::CrossEntropy& op, T* logits, int64_t t) {
  const int32_t target = op.targets.as<int32_t>()[t];
  const int64_t classes = op.classes;
  if (target == kNoTarget) {
    if (op.backward) std::fill_n(logits, op.logits.columns, T{});
    return 0;
  }
  const bool can_hold_exponentials = std::is_same_v<T, float> && op.cap == 0;
  const float largest = largest_of(logits, classes);
  const double target_margin = static_cast<double>(to_float(logits[target])) - largest;
  const double total = sum_of_exponentials(logits, classes, largest, op.backward && can_hold_exponentials,
                                           logits + op.logits.stride);
  const double loss = std::log(total) - target_margin;

  if (op.backward) {
    const float weight = op.weights.empty() ? 1 : op.weights.as<float>()[t];
    const double slope = z_slope(op.z_loss, largest, total);
    const Vector factor = broadcast(static_cast<float>(weight * (1 + slope) / total));
    const Vector target_slope = cap_slope(load(logits + target, 1), op.cap);
    for_each_vector(classes, [&](int64_t i, int64_t n) STRATA_INLINE {
      const Vector held = load(logits + i, n);
      const Vector gradient =
          factor * (can_hold_exponentials ? held : exponential(held - broadcast(largest)));
      store(op.cap > 0 ? gradient * cap_slope(held, op.cap) : gradient, logits + i, n);
    });
    store(target_slope * broadcast(static_cast<float>(weight * target_gradient(loss, slope))),
          logits + target, 1);
    std::fill(logits + classes, logits + op.logits.columns, T{});
  }
  return static_cast<float>(loss);
}

// Calls visit(t, the logits of token t).
template <typename View, typename Visit>
void for_each_token(const View& logits, const Workers& workers, const Visit& visit) {
  constexpr int64_t kRowsPerTask = 8;  // of a real vocabulary, so that most next rows are the same thread's
  with_type(logits.dtype, [&]<typename T>(T) {
    workers.for_each_range(logits.rows, logits.columns / kRowsPerTask, [&](int64_t first, int64_t end) {
      for (int64_t t = first; t < end; ++t) visit(t, logits.template as<T>() + t * logits.stride);
    });
  });
}

void cross_entropy(const ops::CrossEntropy& op, const Workers& workers) {
  for_each_token(op.logits, workers,
                 [&](int64_t t, auto* logits) { op.losses.as<float>()[t] = row_loss(op, logits, t); });
}

void softmax_part(const ops::SoftmaxPart& op, const Workers& workers) {
  for_each_token(op.logits, workers, [&]<typename T>(int64_t t, const T* logits) {
    float* normaliser = row_of<float>(op.normalisers, t);
    normaliser[0] = std::max(largest_of(logits, op.classes), std::numeric_limits<float>::lowest());
    normaliser[1] = static_cast<float>(sum_of_exponentials(const_cast<T*>(logits), op.classes, normaliser[0],
                                                           /*keep=*/false, logits + op.logits.stride));
  });
}

template <typename T>
float part_loss(const ops::CrossEntropyPart& op, T* logits, int64_t t) {
  const int32_t target = op.targets.as<int32_t>()[t];
  const int64_t live = target == kNoTarget ? 0 : op.classes.count;
  float largest = -kInfinity;
  double total = 0;
  for (int64_t at = t; at < op.normalisers.rows; at += op.logits.rows)
    largest = std::max(largest, row_of<float>(op.normalisers, at)[0]);
  for (int64_t at = t; at < op.normalisers.rows; at += op.logits.rows) {
    const float* part = row_of<float>(op.normalisers, at);
    total += part[1] * std::exp(static_cast<double>(part[0]) - largest);
  }
  T* const hit = op.classes.holds(target) ? logits + (target - op.classes.first) : nullptr;
  const double loss = hit == nullptr ? 0 : std::log(total) - (static_cast<double>(to_float(*hit)) - largest);

  if (op.backward) {
    const float weight = op.weights.empty() ? 1 : op.weights.as<float>()[t];
    const double slope = z_slope(op.z_loss, largest, total);
    const Vector factor = broadcast(static_cast<float>(weight * (1 + slope) / total));
    const Vector target_slope = hit != nullptr ? cap_slope(load(hit, 1), op.cap) : zeros();
    for_each_vector(live, [&](int64_t i, int64_t n) STRATA_INLINE {
      prefetch_far(logits + op.logits.stride + i);
      const Vector held = load(logits + i, n), gradient = factor * exponential(held - broadcast(largest));
      store(op.cap > 0 ? gradient * cap_slope(held, op.cap) : gradient, logits + i, n);
    });
    if (hit != nullptr)
      store(target_slope * broadcast(static_cast<float>(weight * target_gradient(loss, slope))), hit, 1);
    std::fill(logits + live, logits + op.logits.columns, T{});
  }
  return static_cast<float>(loss);
}

void cross_entropy_part(const ops::CrossEntropyPart& op, const Workers& workers) {
  for_each_token(op.logits, workers,
                 [&](int64_t t, auto* logits) { op.losses.as<float>()[t] = part_loss(op, logits, t); });
}

}  // namespace
}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strata::cpu {

STRATA_DISPATCH_KERNEL(CrossEntropy, cross_entropy);
STRATA_DISPATCH_KERNEL(SoftmaxPart, softmax_part);
STRATA_DISPATCH_KERNEL(CrossEntropyPart, cross_entropy_part);

}  // namespace strata::cpu
#endif
