#pragma once

// The experts' activation on packs, for its own kernels and for the products that it is fused with.

#include <cmath>
#include <tuple>

#include "core/cuda/kernels/curve.cuh"
#include "core/cuda/pack.cuh"
#include "core/cuda/view.h"
#include "core/expert_ops.h"

namespace strata::cuda::experts {

// Every ops::ExpertCurve is (u + shift) * g * sigmoid(linear * g + cubic * g^3), where g and u are the
// clamped gate and up. So one instance of a product serves them all.
class Curve {
 public:
  Curve() = default;
  explicit Curve(const ops::ExpertCurve& curve) {
    if (curve.kind == ops::ExpertCurve::Kind::gelu_tanh) {
      linear_ = GeluTanh::kLinear;
      cubic_ = GeluTanh::kCubic;
    } else if (curve.kind == ops::ExpertCurve::Kind::clamped) {
      linear_ = curve.alpha;
      limit_ = curve.limit;
      shift_ = 1;
    }
  }

  struct Point {
    float value, by_gate, by_up;  // f and its two derivatives
  };

  // Comparisons keep a NaN, which fminf would drop.
  __device__ __forceinline__ Point at(float gate, float up) const {
    const bool gate_clamped = gate > limit_, up_clamped = fabsf(up) > limit_;
    const float g = gate_clamped ? limit_ : gate, u = (up_clamped ? copysignf(limit_, up) : up) + shift_;
    const float bend = __fmul_rn(cubic_ * g, g), s = sigmoid(g * (linear_ + bend)), gated = g * s;
    return {gated * u, gate_clamped ? 0 : u * (s + gated * (1 - s) * (linear_ + 3 * bend)),
            up_clamped ? 0 : gated};
  }

  template <int N>
  __device__ __forceinline__ Floats<N> values(const Floats<N>& gate, const Floats<N>& up) const {
    Floats<N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) result[i] = at(gate[i], up[i]).value;
    return result;
  }

 private:
  float linear_ = 1, cubic_ = 0, limit_ = INFINITY, shift_ = 0;
};

// The part of ops::ExpertActivationBackward that goes element by element.
template <typename T>
struct ActivationGradient {
  explicit ActivationGradient(const ops::ExpertActivationBackward& op)
      : curve(op.curve),
        x(view_of<const T>(op.x)),
        weights(view_of<const float>(op.weights)),
        dx(view_of<T>(op.dx)),
        weighted(view_of<T>(op.weighted)),
        width(static_cast<int>(op.dy.columns)) {}

  Curve curve;
  View<const T> x;
  View<const float> weights;
  View<T> dx, weighted;
  int width;

  auto views() { return std::tie(x, weights, dx, weighted); }

  template <int N>
  struct Inputs {
    Pack<T, N> gate, up;
  };

  template <int N>
  __device__ __forceinline__ Inputs<N> fetch(int row, int column) const {
    return {load_pack<N>(x.row(row) + column), load_pack<N>(x.row(row) + width + column)};
  }

  // Writes one pack's dx and `weighted`, and returns its sum of dy * f(x).
  template <int N>
  __device__ __forceinline__ float apply(int row, int column, const Inputs<N>& inputs, const Floats<N>& dy,
                                         float weight) const {
    const Floats<N> gate = unpack(inputs.gate), up = unpack(inputs.up);
    Floats<N> dgate, dup, values;
    float dot = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Curve::Point point = curve.at(gate[i], up[i]);
      dgate[i] = weight * dy[i] * point.by_gate;
      dup[i] = weight * dy[i] * point.by_up;
      values[i] = weight * point.value;
      dot += dy[i] * point.value;
    }
    store(dx.row(row) + column, dgate);
    store(dx.row(row) + width + column, dup);
    if (weighted.data != nullptr) store(weighted.row(row) + column, values);
    return dot;
  }
};

}  // namespace strata::cuda::experts
