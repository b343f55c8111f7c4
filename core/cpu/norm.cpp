#include <cmath>

#include "core/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/norm.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {
namespace {

// Turns x into (x - mean) * inverse_deviation.
struct Normaliser {
  Vector mean, inverse_deviation;

  HWY_INLINE Vector operator()(Vector x) const { return (x - mean) * inverse_deviation; }
};

template <typename T>
HWY_INLINE Normaliser measure(ops::NormKind kind, float epsilon, const T* x, int64_t width) {
  const auto size = static_cast<float>(width);
  Vector mean = zeros();
  if (kind == ops::NormKind::layer) {
    for_each_vector(width, [&](int64_t i, int64_t n) STRATA_INLINE { mean = mean + load(x + i, n); });
    mean = broadcast(sum_of(mean) / size);
  }
  Vector squares = zeros();
  for_each_vector(width, [&](int64_t i, int64_t n) STRATA_INLINE {
    const Vector centred = first_lanes(load(x + i, n) - mean, n, zeros());
    squares = hn::MulAdd(centred, centred, squares);
  });
  return {mean, broadcast(1 / std::sqrt(sum_of(squares) / size + epsilon))};
}

// What multiplies the normalised values.
template <typename T>
struct Gains {
  explicit Gains(const auto& op)
      : weight(op.weight.empty() ? nullptr : op.weight.template as<T>()), offset(op.offset) {}

  HWY_INLINE Vector operator()(int64_t i, int64_t n) const {
    return (weight != nullptr ? load(weight + i, n) : zeros()) + broadcast(offset);
  }

  const T* weight;
  float offset;
};

template <typename T>
void forward_run(const ops::Norm& op, int64_t t, int64_t column) {
  const T* x = row_of<T>(op.x, t) + column;
  const Gains<T> gains(op);
  const T* bias = op.bias.empty() ? nullptr : op.bias.as<T>();
  T* y = row_of<T>(op.y, t) + column;
  const Normaliser normalise = measure(op.kind, op.epsilon, x, op.width);
  for_each_vector(op.width, [&](int64_t i, int64_t n) STRATA_INLINE {
    prefetch_next_page(x + i, y + i);
    const Vector shift = bias != nullptr ? load(bias + i, n) : zeros();
    store(hn::MulAdd(normalise(load(x + i, n)), gains(i, n), shift), y + i, n);
  });
}

// Adds the run's share to dweight and dbias.
template <typename T>
void backward_run(const ops::NormBackward& op, int64_t t, int64_t column, float* dweight, float* dbias) {
  const int64_t width = op.width;
  const T* x = row_of<T>(op.x, t) + column;
  const T* dy = row_of<T>(op.dy, t) + column;
  const Gains<T> gains(op);
  const T* dresidual = op.dresidual.empty() ? nullptr : row_of<T>(op.dresidual, t) + column;
  T* dx = row_of<T>(op.dx, t) + column;
  const Normaliser normalise = measure(op.kind, op.epsilon, x, width);

  // With g = dy * weight, dx is g less its parts along the normalised x and along the constant vector.
  Vector along_x = zeros(), along_ones = zeros();
  for_each_vector(width, [&](int64_t i, int64_t n) STRATA_INLINE {
    prefetch_next_page(x + i, dy + i);
    const Vector normalised = normalise(load(x + i, n)), gradient = load(dy + i, n);
    const Vector g = gradient * gains(i, n);
    along_x = hn::MulAdd(g, normalised, along_x);
    along_ones = along_ones + g;
    store(hn::MulAdd(gradient, normalised, load(dweight + i, n)), dweight + i, n);
    store(gradient + load(dbias + i, n), dbias + i, n);
  });
  const auto size = static_cast<float>(width);
  along_x = broadcast(sum_of(along_x) / size);
  along_ones = broadcast(op.kind == ops::NormKind::layer ? sum_of(along_ones) / size : 0);

  for_each_vector(width, [&](int64_t i, int64_t n) STRATA_INLINE {
    prefetch_next_page(dx + i);
    if (dresidual != nullptr) prefetch_next_page(dresidual + i);
    const Vector g = load(dy + i, n) * gains(i, n);
    const Vector rest = hn::NegMulAdd(normalise(load(x + i, n)), along_x, g - along_ones);
    const Vector passed = dresidual != nullptr ? load(dresidual + i, n) : zeros();
    store(hn::MulAdd(rest, normalise.inverse_deviation, passed), dx + i, n);
  });
}

void norm(const ops::Norm& op, const Workers& workers) {
  with_type(op.x.dtype, [&]<typename T>(T) {
    workers.for_each_row(op.x, [&](int64_t t) {
      for (int64_t column = 0; column < op.x.columns; column += op.width) forward_run<T>(op, t, column);
    });
  });
}

// shares: [tasks, 2 * width]. Each task takes a fixed range of rows, and leaves its dweight and dbias there.
void norm_backward(const ops::NormBackward& op, const Tensor& shares, const Workers& workers) {
  const int64_t width = op.width;
  with_type(op.x.dtype, [&]<typename T>(T) {
    workers.for_each_task(shares.rows, [&](int64_t task, int) {
      float* share = row_of<float>(shares, task);
      std::fill_n(share, 2 * width, 0.0F);
      for (int64_t t = op.x.rows * task / shares.rows; t < op.x.rows * (task + 1) / shares.rows; ++t) {
        for (int64_t column = 0; column < op.x.columns; column += width) {
          backward_run<T>(op, t, column, share, share + width);
        }
      }
    });
  });
}

}  // namespace
}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strata::cpu {

STRATA_DISPATCH_KERNEL(Norm, norm);
HWY_EXPORT(norm_backward);

namespace {

Tensor gradient_shares(const ops::NormBackward& op, int threads, std::byte* memory) {
  const int64_t tasks = std::min<int64_t>(divide_up(op.x.elements(), Workers::kTaskElements), 16 * threads);
  return Tensor::matrix(memory, DType::f32, tasks, 2 * op.width);
}

}  // namespace

int64_t scratch_bytes(const ops::NormBackward& op, int threads) {
  return gradient_shares(op, threads, nullptr).extent_bytes();
}

void run(const ops::NormBackward& op, const Workers& workers) {
  const int64_t width = op.width;
  const Tensor shares = gradient_shares(op, workers.threads(), workers.scratch<std::byte>());
  HWY_DYNAMIC_DISPATCH(norm_backward)(op, shares, workers);
  if (!op.dweight.empty()) sum_columns(shares.slice_columns(0, width), op.dweight, op.accumulate, workers);
  if (!op.dbias.empty()) sum_columns(shares.slice_columns(width, width), op.dbias, op.accumulate, workers);
}

}  // namespace strata::cpu
#endif
