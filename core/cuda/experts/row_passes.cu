// The experts' passes that run at the speed of memory. A warp takes a row, so it can sum over it alone.

#include "core/cuda/experts/activation.cuh"
#include "core/cuda/experts/experts.h"
#include "core/cuda/experts/rows.cuh"
#include "core/cuda/launch.cuh"
#include "core/cuda/reduce.cuh"

namespace strata::cuda {
namespace {

using namespace experts;

template <int N>
__device__ __forceinline__ float dot_of(const Floats<N>& a, const Floats<N>& b) {
  float dot = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) dot += a[i] * b[i];
  return dot;
}

template <typename T, int N>
__global__ void expert_activation_kernel(Rows rows, Curve curve, View<const T> x, View<T> y) {
  for (int row = rows.begin() + warp_in_grid(), end = rows.end(); row < end; row += warps_in_grid()) {
    for (int64_t column = lane_index() * N; column < y.columns; column += kWarpSize * N) {
      const T* gate = x.row(row) + column;
      store(y.row(row) + column, curve.values(load<N>(gate), load<N>(gate + y.columns)));
    }
  }
}

// The rest of ops::ExpertActivationBackward. `bias` is [experts * width].
template <typename T>
struct RouteGradient {
  explicit RouteGradient(const ops::ExpertActivationBackward& op)
      : bias(view_of<const T>(op.bias)),
        d_tokens(view_of<const T>(op.d_tokens)),
        d_weights(view_of<float>(op.d_weights)) {}

  View<const T> bias, d_tokens;
  View<float> d_weights;

  auto views() { return std::tie(bias, d_tokens, d_weights); }

  // `dot` is this lane's share of the row's sum of dy * f(x).
  template <int N>
  __device__ __forceinline__ void write(const Rows& rows, int row, float dot) const {
    if (d_weights.data == nullptr) return;
    if (bias.data != nullptr) {
      const T *own_bias = bias.data + rows.expert_of(row) * d_tokens.columns,
              *gradient = d_tokens.row(rows.token(row));
      for (int64_t column = lane_index() * N; column < d_tokens.columns; column += kWarpSize * N)
        dot += dot_of(load<N>(gradient + column), load<N>(own_bias + column));
    }
    dot = warp_reduce(dot, Add());
    if (lane_index() == 0) rows.of_route(d_weights, row) = dot;
  }
};

template <typename T, int N>
__global__ void expert_activation_backward_kernel(Rows rows, ActivationGradient<T> gradient, View<const T> dy,
                                                  RouteGradient<T> route) {
  for (int row = rows.begin() + warp_in_grid(), end = rows.end(); row < end; row += warps_in_grid()) {
    const float weight = rows.of_route(gradient.weights, row);
    float dot = 0;
    for (int column = lane_index() * N; column < gradient.width; column += kWarpSize * N) {
      dot += gradient.apply(row, column, gradient.template fetch<N>(row, column),
                            load<N>(dy.row(row) + column), weight);
    }
    route.template write<N>(rows, row, dot);
  }
}

__global__ void route_gradients_kernel(Rows rows, View<const float> dots, RouteGradient<Bf16> route) {
  for (int row = rows.begin() + warp_in_grid(), end = rows.end(); row < end; row += warps_in_grid()) {
    float dot = 0;
    for (int part = lane_index(); part < dots.columns; part += kWarpSize) dot += dots.row(row)[part];
    route.write<kBf16Pack>(rows, row, dot);
  }
}

constexpr int kLanePacks = 4;  // that a lane has in flight of each route

// A warp takes every `parts`-th strip of a token's columns. Lane j looks up the route in slot j.
template <typename T, int N>
__global__ void combine_routes_kernel(Rows rows, View<const int32_t> row_of_route, View<const T> x,
                                      View<const float> weights, View<T> y, bool accumulate, int parts) {
  constexpr int step = kWarpSize * N, strip = kLanePacks * step;
  const int begin = rows.begin(), end = rows.end(), lane = lane_index();
  if (accumulate && begin == end) return;
  for (int64_t piece = warp_in_grid(); piece < y.rows * parts; piece += warps_in_grid()) {
    const int64_t token = piece / parts;
    const int own_row = (lane < rows.chosen ? row_of_route.row(token)[lane] : -1) - rows.window_first;
    const bool counts = own_row >= begin && own_row < end;
    const unsigned slots = __ballot_sync(kAllLanes, counts);
    if (accumulate && slots == 0) continue;
    const float own_weight = counts && weights.data != nullptr ? weights.row(token)[lane] : 1;

    for (int64_t first = piece % parts * strip; first < y.columns; first += parts * strip) {
      const int64_t column = first + lane * N;
      Floats<N> sums[kLanePacks] = {};
      const auto add = [&](const T* from, float weight) {
        Pack<T, N> packs[kLanePacks] = {};
#pragma unroll
        for (int i = 0; i < kLanePacks; ++i) {
          if (column + i * step < y.columns) packs[i] = load_pack<N>(from + column + i * step);
        }
#pragma unroll
        for (int i = 0; i < kLanePacks; ++i) {
          const Floats<N> values = unpack(packs[i]);
#pragma unroll
          for (int j = 0; j < N; ++j) sums[i][j] += weight * values[j];
        }
      };
      for (unsigned rest = slots; rest != 0; rest &= rest - 1) {
        const int slot = __ffs(static_cast<int>(rest)) - 1, row = __shfl_sync(kAllLanes, own_row, slot);
        add(x.row(row), __shfl_sync(kAllLanes, own_weight, slot));
      }
      if (accumulate) add(y.row(token), 1);
#pragma unroll
      for (int i = 0; i < kLanePacks; ++i) {
        if (column + i * step < y.columns) store(y.row(token) + column + i * step, sums[i]);
      }
    }
  }
}

template <typename T, int N>
__global__ void scale_rows_kernel(View<const T> x, View<const float> factors, View<T> y, bool accumulate,
                                  View<const T> other, View<float> dots) {
  for (int64_t row = warp_in_grid(); row < x.rows; row += warps_in_grid()) {
    const float factor = *factors.row(row);
    float dot = 0;
    for (int64_t column = lane_index() * N; column < x.columns; column += kWarpSize * N) {
      const Floats<N> values = load<N>(x.row(row) + column);
      if (other.data != nullptr) dot += dot_of(values, load<N>(other.row(row) + column));
      Floats<N> result = accumulate ? load<N>(y.row(row) + column) : Floats<N>{};
#pragma unroll
      for (int i = 0; i < N; ++i) result[i] += factor * values[i];
      store(y.row(row) + column, result);
    }
    if (other.data == nullptr) continue;
    dot = warp_reduce(dot, Add());
    if (lane_index() == 0) *dots.row(row) = dot;
  }
}

}  // namespace

void run(const ops::ExpertActivation& op, const LaunchContext& context) {
  with_access(op.y.dtype, in_whole_packs(op.x, op.y), [&]<typename T, int N>(Access<T, N>) {
    launch("expert_activation", expert_activation_kernel<T, N>, warps_for(op.y.rows, context.gpu),
           context.stream, op.rows, op.curve, op.x, op.y);
  });
}

void run(const ops::ExpertActivationBackward& op, const LaunchContext& context) {
  const bool packed = in_whole_packs(op.x, op.dy, op.dx, op.weighted, op.bias, op.d_tokens);
  with_access(op.dy.dtype, packed, [&]<typename T, int N>(Access<T, N>) {
    launch("expert_activation_backward", expert_activation_backward_kernel<T, N>,
           warps_for(op.dy.rows, context.gpu), context.stream, op.rows, op, op.dy, op);
  });
}

void finish_route_gradients(const ops::ExpertActivationBackward& op, const ConstTensor& dots,
                            const LaunchContext& context) {
  launch("route_gradients", route_gradients_kernel, warps_for(op.dy.rows, context.gpu), context.stream,
         op.rows, dots, op);
}

void run(const ops::CombineRoutes& op, const LaunchContext& context) {
  STRATA_CHECK(op.rows.chosen <= kWarpSize);
  with_access(op.y.dtype, in_whole_packs(op.x, op.y), [&]<typename T, int N>(Access<T, N>) {
    const int64_t parts = std::min(divide_up(resident_warps(context.gpu), op.y.rows),
                                   divide_up(op.y.columns, kLanePacks * kWarpSize * N));
    launch("combine_routes", combine_routes_kernel<T, N>, warps_for(op.y.rows * parts, context.gpu),
           context.stream, op.rows, op.row_of_route, op.x, op.weights, op.y, op.accumulate,
           static_cast<int>(parts));
  });
}

void run(const ops::ScaleRows& op, const LaunchContext& context) {
  with_access(op.x.dtype, in_whole_packs(op.x, op.y, op.other), [&]<typename T, int N>(Access<T, N>) {
    launch("scale_rows", scale_rows_kernel<T, N>, warps_for(op.x.rows, context.gpu), context.stream, op.x,
           op.factors, op.y, op.accumulate, op.other, op.dots);
  });
}

void preload_row_passes() {
  preload(route_gradients_kernel);
  for_each_access([]<typename T, int N>(Access<T, N>) {
    preload(expert_activation_kernel<T, N>);
    preload(expert_activation_backward_kernel<T, N>);
    preload(combine_routes_kernel<T, N>);
    preload(scale_rows_kernel<T, N>);
  });
}

}  // namespace strata::cuda
