// The kernels of a mixture of experts that work row by row.

#include "core/cpu/expert_rows.h"

#include "core/cpu/gelu.h"
#include "core/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/expert_rows.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {
namespace {

using Kind = ops::ExpertCurve::Kind;

// As in activation.cpp, a block takes two short passes: the exponentials, then their use.
constexpr int64_t kBlock = 32 * kLanes;

// Every curve is gate * sigmoid(z) * factor. Its clamps keep a NaN.
template <Kind Which>
struct Curve {
  float limit, alpha;

  HWY_INLINE Vector gate(Vector x) const {
    return Which == Kind::clamped ? hn::IfThenElse(x > broadcast(limit), broadcast(limit), x) : x;
  }

  HWY_INLINE Vector factor(Vector up) const {
    if (Which != Kind::clamped) return up;
    return hn::IfThenElse(up < broadcast(-limit), broadcast(-limit), gate(up)) + broadcast(1);
  }

  // The gradient, or zero if `x` is past the limit.
  HWY_INLINE Vector passed(Vector gradient, Vector x) const {
    return Which == Kind::clamped ? hn::IfThenZeroElse(x > broadcast(limit), gradient) : gradient;
  }

  // z / gate if `cubic` is kGeluCubic, and dz / dgate if it is three times that.
  HWY_INLINE Vector steepness(Vector gate, float cubic) const {
    if (Which == Kind::gelu_tanh) return hn::MulAdd(gate * gate, broadcast(cubic), broadcast(kGeluLinear));
    return broadcast(Which == Kind::clamped ? alpha : 1);
  }

  // odds = e^-z, so that sigmoid(z) = 1 / (1 + odds) and 1 - sigmoid(z) = odds * sigmoid(z).
  template <typename T>
  HWY_INLINE void find_odds(const T* x, int64_t size, float* odds) const {
    for_each_vector(size, [&](int64_t i, int64_t n) STRATA_INLINE {
      prefetch_next_page(x + i);
      const Vector g = gate(load(x + i, n));
      store(exponential(hn::Min(hn::Neg(g * steepness(g, kGeluCubic)), broadcast(88))), odds + i);
    });
  }
};

// Calls body(curve, a value of the working type, row) for each of the op's rows.
template <typename Body>
void for_each_activated_row(const auto& op, const Workers& workers, const Body& body) {
  const Range rows = all_rows(op.rows);
  const auto run = [&](const auto& curve) {
    with_type(op.x.dtype, [&](auto type) {
      workers.for_each_range(rows.count, op.x.columns, [&](int64_t first, int64_t end) {
        for (int64_t row = first; row < end; ++row) body(curve, type, rows.first + row);
      });
    });
  };
  const auto [kind, limit, alpha] = op.curve;
  if (kind == Kind::silu) return run(Curve<Kind::silu>{});
  kind == Kind::gelu_tanh ? run(Curve<Kind::gelu_tanh>{}) : run(Curve<Kind::clamped>{limit, alpha});
}

template <typename T>
float dot(const T* a, const T* b, int64_t size) {
  Vector sum = zeros();
  for_each_vector(size, [&](int64_t i, int64_t n)
                            STRATA_INLINE { sum = hn::MulAdd(load(a + i, n), load(b + i, n), sum); });
  return sum_of(sum);
}

template <typename T, Kind Which>
void forward_row(const ops::ExpertActivation& op, Curve<Which> curve, int64_t row) {
  const int64_t width = op.y.columns, index = row - op.rows.window.first;
  for (int64_t left = 0; left < width; left += kBlock) {
    const T *x = row_of<T>(op.x, index) + left, *up = x + width;
    T* y = row_of<T>(op.y, index) + left;
    const int64_t size = std::min(kBlock, width - left);
    HWY_ALIGN float odds[kBlock];
    curve.find_odds(x, size, odds);
    for_each_vector(size, [&](int64_t i, int64_t n) STRATA_INLINE {
      prefetch_next_page(up + i, y + i);
      const Vector value = curve.gate(load(x + i, n)) / (broadcast(1) + load(odds + i));
      store(value * curve.factor(load(up + i, n)), y + i, n);
    });
  }
}

template <typename T, Kind Which>
void backward_row(const ops::ExpertActivationBackward& op, Curve<Which> curve, int64_t row) {
  const int64_t width = op.dy.columns, index = row - op.rows.window.first;
  const Vector weight = broadcast(route_element(op.weights, op.rows, row));
  Vector d_weight = zeros();
  for (int64_t left = 0; left < width; left += kBlock) {
    const T *x = row_of<T>(op.x, index) + left, *dy = row_of<T>(op.dy, index) + left;
    T *dx = row_of<T>(op.dx, index) + left, *weighted = row_of<T>(op.weighted, index) + left;
    const int64_t size = std::min(kBlock, width - left);
    HWY_ALIGN float odds[kBlock];
    curve.find_odds(x, size, odds);
    for_each_vector(size, [&](int64_t i, int64_t n) STRATA_INLINE {
      prefetch_next_page(x + width + i, dy + i, dx + i, dx + width + i);
      const Vector input = load(x + i, n), up = load(x + width + i, n), gradient = load(dy + i, n);
      const Vector gate = curve.gate(input), factor = curve.factor(up);
      const Vector sigmoid = broadcast(1) / (broadcast(1) + load(odds + i)), value = gate * sigmoid;
      const Vector rest = load(odds + i) * sigmoid * curve.steepness(gate, 3 * kGeluCubic);
      const Vector activated = value * factor, scaled = weight * gradient;
      d_weight = hn::MulAdd(gradient, activated, d_weight);
      store(weight * activated, weighted + i, n);
      store(curve.passed(scaled * factor * hn::MulAdd(value, rest, sigmoid), input), dx + i, n);
      store(curve.passed(scaled * value, hn::Abs(up)), dx + width + i, n);
    });
  }
  float sum = sum_of(d_weight);
  if (!op.bias.empty()) {
    const int64_t size = op.d_tokens.columns;
    sum += dot(row_of<T>(op.d_tokens, token_of(op.rows, row)),
               op.bias.as<T>() + expert_of(op.rows, row) * size, size);
  }
  route_element(op.d_weights, op.rows, row) = sum;
}

void expert_activation(const ops::ExpertActivation& op, const Workers& workers) {
  for_each_activated_row(op, workers,
                         [&]<typename T>(auto curve, T, int64_t row) { forward_row<T>(op, curve, row); });
}

void expert_activation_backward(const ops::ExpertActivationBackward& op, const Workers& workers) {
  for_each_activated_row(op, workers,
                         [&]<typename T>(auto curve, T, int64_t row) { backward_row<T>(op, curve, row); });
}

template <typename T>
void combine_token(const ops::CombineRoutes& op, Range rows, int64_t t) {
  const T* terms[ops::RouterPolicy::kMostChosen];
  float weights[ops::RouterPolicy::kMostChosen];
  int64_t count = 0;
  for (int64_t slot = 0; slot < op.rows.chosen; ++slot) {
    const int64_t row = row_of<int32_t>(op.row_of_route, t)[slot];
    if (!rows.holds(row)) continue;
    terms[count] = row_of<T>(op.x, row - op.rows.window.first);
    weights[count++] = op.weights.empty() ? 1 : row_of<float>(op.weights, t)[slot];
  }
  if (count == 0 && op.accumulate) return;
  T* y = row_of<T>(op.y, t);
  const int64_t stride = op.x.stride;
  const bool accumulate = op.accumulate;
  for_each_vector(op.y.columns, [&](int64_t i, int64_t n) STRATA_INLINE {
    prefetch_next_page(y + i);
    Vector sum = accumulate ? load(y + i, n) : zeros();
    for (int64_t term = 0; term < count; ++term) {
      prefetch_far(terms[term] + stride + i);  // the expert's next token comes soon
      sum = hn::MulAdd(broadcast(weights[term]), load(terms[term] + i, n), sum);
    }
    store(sum, y + i, n);
  });
}

void combine_routes(const ops::CombineRoutes& op, const Workers& workers) {
  const Range rows = all_rows(op.rows);
  if (rows.empty() && op.accumulate) return;
  with_type(op.y.dtype, [&]<typename T>(T) {
    workers.for_each_row(op.y, [&](int64_t t) { combine_token<T>(op, rows, t); });
  });
}

void scale_rows(const ops::ScaleRows& op, const Workers& workers) {
  with_type(op.x.dtype, [&]<typename T>(T) {
    workers.for_each_row(op.x, [&](int64_t t) HWY_ATTR {
      const T* x = row_of<T>(op.x, t);
      if (!op.other.empty()) *row_of<float>(op.dots, t) = dot(x, row_of<T>(op.other, t), op.x.columns);
      T* y = row_of<T>(op.y, t);
      const Vector factor = broadcast(*row_of<float>(op.factors, t));
      for_each_vector(op.x.columns, [&](int64_t i, int64_t n) STRATA_INLINE {
        prefetch_next_page(x + i, y + i);
        store(hn::MulAdd(factor, load(x + i, n), op.accumulate ? load(y + i, n) : zeros()), y + i, n);
      });
    });
  });
}

}  // namespace
}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strata::cpu {

STRATA_DISPATCH_KERNEL(ExpertActivation, expert_activation);
STRATA_DISPATCH_KERNEL(ExpertActivationBackward, expert_activation_backward);
STRATA_DISPATCH_KERNEL(CombineRoutes, combine_routes);
STRATA_DISPATCH_KERNEL(ScaleRows, scale_rows);

}  // namespace strata::cpu
#endif
