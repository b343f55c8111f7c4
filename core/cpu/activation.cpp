#include "core/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/activation.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/gelu.h"
#include "core/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {
namespace {

// One long chain of dependent steps leaves the processor idle, so a block takes two short passes: the
// exponentials, then their use.
constexpr int64_t kBlock = 32 * kLanes;

// odds = e^-z, so that sigmoid(z) = 1 / (1 + odds) and 1 - sigmoid(z) = odds * sigmoid(z).
template <typename T>
void find_odds(ops::ActivationKind kind, const T* x, int64_t size, float* odds) {
  if (kind == ops::ActivationKind::identity) {
    std::fill_n(odds, round_up(size, kLanes), 0.0F);
    return;
  }
  for_each_vector(size, [&](int64_t i, int64_t n) STRATA_INLINE {
    prefetch_next_page(x + i);
    const Vector input = load(x + i, n);
    const Vector minus_z =
        kind != ops::ActivationKind::gelu_tanh
            ? hn::Neg(input)
            : input * hn::MulAdd(input * input, broadcast(-kGeluCubic), broadcast(-kGeluLinear));
    store(exponential(hn::Min(minus_z, broadcast(88))), odds + i);
  });
}

// `up` is null without a gate.
template <typename T>
void forward_block(ops::ActivationKind kind, const T* x, const T* up, T* y, int64_t size) {
  HWY_ALIGN float odds[kBlock];
  find_odds(kind, x, size, odds);
  for_each_vector(size, [&](int64_t i, int64_t n) STRATA_INLINE {
    prefetch_next_page(y + i);
    const Vector amplitude = kind == ops::ActivationKind::sigmoid ? broadcast(1) : load(x + i, n);
    Vector value = amplitude / (broadcast(1) + load(odds + i));
    if (up != nullptr) {
      prefetch_next_page(up + i);
      value = value * load(up + i, n);
    }
    store(value, y + i, n);
  });
}

template <typename T>
void backward_block(ops::ActivationKind kind, const T* x, const T* up, const T* dy, T* dx, T* dup,
                    int64_t size) {
  HWY_ALIGN float odds[kBlock];
  find_odds(kind, x, size, odds);
  for_each_vector(size, [&](int64_t i, int64_t n) STRATA_INLINE {
    prefetch_next_page(dy + i, dx + i);
    const Vector input = load(x + i, n), sigmoid = broadcast(1) / (broadcast(1) + load(odds + i));
    const bool is_sigmoid = kind == ops::ActivationKind::sigmoid;
    const Vector value = is_sigmoid ? sigmoid : input * sigmoid;
    Vector gradient = load(dy + i, n), rest = load(odds + i) * sigmoid;
    if (kind == ops::ActivationKind::gelu_tanh) {
      rest = rest * hn::MulAdd(input * input, broadcast(3 * kGeluCubic), broadcast(kGeluLinear));  // dz / dx
    }
    if (up != nullptr) {
      prefetch_next_page(up + i, dup + i);
      const Vector factor = load(up + i, n);
      store(gradient * value, dup + i, n);
      gradient = gradient * factor;
    }
    store(gradient * hn::MulAdd(value, rest, is_sigmoid ? zeros() : sigmoid), dx + i, n);
  });
}

void activation(const ops::Activation& op, const Workers& workers) {
  const int64_t width = op.y.columns;
  const ConstTensor up = op.multiplier();
  with_type(op.x.dtype, [&]<typename T>(T) {
    workers.for_each_row(op.x, [&](int64_t t) {
      for (int64_t i = 0; i < width; i += kBlock) {
        forward_block(op.kind, row_of<T>(op.x, t) + i, up.empty() ? nullptr : row_of<T>(up, t) + i,
                      row_of<T>(op.y, t) + i, std::min(kBlock, width - i));
      }
    });
  });
}

void activation_backward(const ops::ActivationBackward& op, const Workers& workers) {
  const int64_t width = op.dy.columns;
  const ConstTensor up = op.multiplier();
  with_type(op.x.dtype, [&]<typename T>(T) {
    workers.for_each_row(op.x, [&](int64_t t) {
      for (int64_t i = 0; i < width; i += kBlock) {
        backward_block(op.kind, row_of<T>(op.x, t) + i, up.empty() ? nullptr : row_of<T>(up, t) + i,
                       row_of<T>(op.dy, t) + i, row_of<T>(op.dx, t) + i,
                       up.empty() ? nullptr : row_of<T>(op.d_multiplier(), t) + i,
                       std::min(kBlock, width - i));
      }
    });
  });
}

// tanh(x) = (1 - odds) / (1 + odds), where odds = e^(-2 x).
void soft_cap(const ops::SoftCap& op, const Workers& workers) {
  with_type(op.y.dtype, [&]<typename T>(T) {
    workers.for_each_row(op.y, [&](int64_t t) HWY_ATTR {
      T* y = row_of<T>(op.y, t);
      for_each_vector(op.y.columns, [&](int64_t i, int64_t n) STRATA_INLINE {
        prefetch_next_page(y + i);
        const Vector power = load(y + i, n) * broadcast(-2 / op.cap);
        const Vector odds =
            exponential(hn::IfThenElse(power > broadcast(40), broadcast(40), power));  // keeps a NaN
        store(broadcast(op.cap) * (broadcast(1) - odds) / (broadcast(1) + odds), y + i, n);
      });
    });
  });
}

}  // namespace
}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strata::cpu {

STRATA_DISPATCH_KERNEL(SoftCap, soft_cap);
STRATA_DISPATCH_KERNEL(Activation, activation);
STRATA_DISPATCH_KERNEL(ActivationBackward, activation_backward);

}  // namespace strata::cpu
#endif
