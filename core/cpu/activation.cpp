#include "core/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/activation.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {
namespace {

// Both activations are x * sigmoid(z): z = x for SiLU, and for GELU twice the argument of its tanh.
constexpr float kGeluLinear = 1.5957691216057308F;  // 2 sqrt(2 / pi)
constexpr float kGeluCubic = kGeluLinear * 0.044715F;

struct Activated {
  Vector value, slope;
};

HWY_INLINE Activated activate(ops::ActivationKind kind, Vector x) {
  const Vector one = broadcast(1);
  Vector z = x, dz = one;
  if (kind == ops::ActivationKind::gelu_tanh) {
    z = x * hn::MulAdd(x * x, broadcast(kGeluCubic), broadcast(kGeluLinear));
    dz = hn::MulAdd(x * x, broadcast(3 * kGeluCubic), broadcast(kGeluLinear));
  }
  const Vector tail = exponential(hn::Neg(hn::Abs(z)));
  const Vector larger = one / (one + tail);  // sigmoid(|z|)
  const Vector smaller = tail * larger;      // 1 - sigmoid(|z|)
  const Vector sigmoid = hn::IfThenElse(z < zeros(), smaller, larger);
  return {x * sigmoid, hn::MulAdd(x * (smaller * larger), dz, sigmoid)};
}

template <typename T>
void forward_row(ops::ActivationKind kind, bool gated, const T* x, T* y, int64_t width) {
  for_each_vector(width, [&](int64_t i, int64_t n) STRATA_INLINE {
    prefetch_next_page(x + i, y + i);
    if (gated) prefetch_next_page(x + width + i);
    const Vector value = activate(kind, load(x + i, n)).value;
    store(gated ? value * load(x + width + i, n) : value, y + i, n);
  });
}

template <typename T>
void backward_row(ops::ActivationKind kind, bool gated, const T* x, const T* dy, T* dx, int64_t width) {
  for_each_vector(width, [&](int64_t i, int64_t n) STRATA_INLINE {
    prefetch_next_page(x + i, dy + i, dx + i);
    const Activated activated = activate(kind, load(x + i, n));
    Vector gradient = load(dy + i, n);
    if (gated) {
      prefetch_next_page(x + width + i, dx + width + i);
      const Vector up = load(x + width + i, n);
      store(gradient * activated.value, dx + width + i, n);
      gradient = gradient * up;
    }
    store(gradient * activated.slope, dx + i, n);
  });
}

void activation(const ops::Activation& op, const Workers& workers) {
  with_type(op.x.dtype, [&]<typename T>(T) {
    workers.for_each_row(op.x, [&](int64_t t) {
      forward_row(op.kind, op.x.columns > op.y.columns, row_of<T>(op.x, t), row_of<T>(op.y, t), op.y.columns);
    });
  });
}

void activation_backward(const ops::ActivationBackward& op, const Workers& workers) {
  with_type(op.x.dtype, [&]<typename T>(T) {
    workers.for_each_row(op.x, [&](int64_t t) {
      backward_row(op.kind, op.x.columns > op.dy.columns, row_of<T>(op.x, t), row_of<T>(op.dy, t),
                   row_of<T>(op.dx, t), op.dy.columns);
    });
  });
}

}  // namespace
}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strata::cpu {

HWY_EXPORT(activation);
HWY_EXPORT(activation_backward);

void run(const ops::Activation& op, const Workers& workers) {
  HWY_DYNAMIC_DISPATCH(activation)(op, workers);
}

void run(const ops::ActivationBackward& op, const Workers& workers) {
  HWY_DYNAMIC_DISPATCH(activation_backward)(op, workers);
}

}  // namespace strata::cpu
#endif
