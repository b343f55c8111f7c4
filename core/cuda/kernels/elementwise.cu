// RoPE, repeated heads, the activations, scaling and capping: one thread for each pack.

#include <numeric>

#include "core/cuda/kernels/curve.cuh"
#include "core/cuda/kernels/kernels.h"
#include "core/cuda/kernels/maximum.cuh"
#include "core/cuda/kernels/rotation.cuh"
#include "core/cuda/launch.cuh"
#include "core/cuda/pack.cuh"
#include "core/cuda/reduce.cuh"

namespace strata::cuda {
namespace {

// A thread takes a pack from the first half of a head's rotated part, and its partner from the second.
template <typename T, int N>
__global__ void rope_kernel(View<T> x, View<const int32_t> positions, View<const float> table, float sign,
                            int64_t pairs, int64_t head_size) {
  const auto [row, pair] = pack_position(blockIdx.x, threadIdx.x, pairs, N);
  if (row >= x.rows) return;
  const int64_t half = table.columns / 2;
  const int64_t head = pair / half, within_half = pair - head * half;
  T* first = x.row(row) + head * head_size + within_half;
  Pack<T, N> a = load_pack<N>(first), b = load_pack<N>(first + half);
  rotate(a, b, table.row(positions.data[row]) + within_half, half, sign);
  store_pack(first, a);
  store_pack(first + half, b);
}

// A thread takes N pairs of neighbours, which are two packs.
template <typename T, int N>
__global__ void adjacent_rope_kernel(View<T> x, View<const int32_t> positions, View<const float> table,
                                     float sign, int64_t pairs, int64_t head_size) {
  const auto [row, pair] = pack_position(blockIdx.x, threadIdx.x, pairs, N);
  if (row >= x.rows) return;
  const int64_t half = table.columns / 2;
  const int64_t head = pair / half, within_half = pair - head * half;
  T* first = x.row(row) + head * head_size + 2 * within_half;
  const float* angles = table.row(positions.data[row]) + within_half;
  const Floats<N> cosine = load<N>(angles), sine = load<N>(angles + half);
  Floats<N> values[2] = {load<N>(first), load<N>(first + N)};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    float &even = values[2 * i / N][2 * i % N], &odd = values[(2 * i + 1) / N][(2 * i + 1) % N];
    const float a = even, b = odd;
    even = a * cosine[i] - b * (sign * sine[i]);
    odd = b * cosine[i] + a * (sign * sine[i]);
  }
  store(first, values[0]);
  store(first + N, values[1]);
}

// In both directions, a thread takes a pack of `shared` through all heads.
template <typename T, int N>
__global__ void repeat_heads_kernel(View<const T> shared, View<T> heads, int64_t head_size) {
  const auto [row, column] = pack_position(blockIdx.x, threadIdx.x, shared.columns, N);
  if (row >= shared.rows) return;
  const Pack<T, N> pack = load_pack<N>(shared.row(row) + column);
  for (int64_t at = column; at < heads.columns; at += head_size) store_pack(heads.row(row) + at, pack);
}

template <typename T, int N>
__global__ void sum_heads_kernel(View<T> shared, View<const T> heads, int64_t head_size) {
  const auto [row, column] = pack_position(blockIdx.x, threadIdx.x, shared.columns, N);
  if (row >= shared.rows) return;
  const T* first = heads.row(row);
  Floats<N> sum{};
  add_packs(sum, column, heads.columns, head_size, [&](int64_t at) { return load_pack<N>(first + at); });
  store(shared.row(row) + column, sum);
}

// This and the next write one pack of each result, and give the largest finite magnitude in them.
template <int N, typename Curve, typename T>
__device__ __forceinline__ float activate(const View<const T>& x, const View<const T>& ups, const View<T>& y,
                                          int64_t row, int64_t column) {
  const bool gated = ups.data != nullptr;
  const Pack<T, N> gate_pack = load_pack<N>(x.row(row) + column);
  const Floats<N> up = unpack(gated ? load_pack<N>(ups.row(row) + column) : filled_pack<T, N>(1));
  const Floats<N> gate = unpack(gate_pack);

  Floats<N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result[i] = Curve::value(gate[i]) * up[i];
  store(y.row(row) + column, result);
  return finite_maximum(0, pack_as<T>(result));
}

template <int N, typename Curve, typename T>
__device__ __forceinline__ float activate_backward(const View<const T>& x, const View<const T>& ups,
                                                   const View<const T>& dy, const View<T>& dx,
                                                   const View<T>& dups, int64_t row, int64_t column) {
  const bool gated = ups.data != nullptr;
  const Pack<T, N> gate_pack = load_pack<N>(x.row(row) + column);
  const Pack<T, N> gradient_pack = load_pack<N>(dy.row(row) + column);
  const Floats<N> up = unpack(gated ? load_pack<N>(ups.row(row) + column) : filled_pack<T, N>(1));
  const Floats<N> gate = unpack(gate_pack);
  const Floats<N> gradient = unpack(gradient_pack);

  Floats<N> dgate, dup;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    dgate[i] = gradient[i] * up[i] * Curve::slope(gate[i]);
    dup[i] = gradient[i] * Curve::value(gate[i]);
  }
  store(dx.row(row) + column, dgate);
  if (gated) store(dups.row(row) + column, dup);
  return finite_maximum(gated ? finite_maximum(0, pack_as<T>(dup)) : 0, pack_as<T>(dgate));
}

template <typename T, int N, typename Curve>
__global__ void activation_kernel(View<const T> x, View<const T> ups, View<T> y) {
  const auto [row, column] = pack_position(blockIdx.x, threadIdx.x, y.columns, N);
  if (row < y.rows) activate<N, Curve>(x, ups, y, row, column);
}

template <typename T, int N, typename Curve>
__global__ void activation_backward_kernel(View<const T> x, View<const T> ups, View<const T> dy, View<T> dx,
                                           View<T> dups) {
  const auto [row, column] = pack_position(blockIdx.x, threadIdx.x, dy.columns, N);
  if (row < dy.rows) activate_backward<N, Curve>(x, ups, dy, dx, dups, row, column);
}

// Either direction with its ops::RowMaxima, for which a block takes a row. Forward, dy is left out.
template <typename Curve, bool kBackward>
__global__ void activation_with_maxima_kernel(View<const Bf16> x, View<const Bf16> ups, View<const Bf16> dy,
                                              View<Bf16> result, View<Bf16> dups, View<float> maxima) {
  constexpr int N = pack_width(DType::bf16);
  const int64_t columns = kBackward ? dy.columns : result.columns;
  float most = 0;
  for (int64_t column = threadIdx.x * N; column < columns; column += blockDim.x * N) {
    most = fmaxf(most, kBackward ? activate_backward<N, Curve>(x, ups, dy, result, dups, blockIdx.x, column)
                                 : activate<N, Curve>(x, ups, result, blockIdx.x, column));
  }
  most = block_reduce(most, Max{});
  if (threadIdx.x == 0) maxima.data[blockIdx.x] = most;
}

template <typename T, int N>
__global__ void scale_kernel(View<T> y, float factor, View<const T> stored_factor) {
  const auto [row, column] = pack_position(blockIdx.x, threadIdx.x, y.columns, N);
  if (row >= y.rows) return;
  if (stored_factor.data != nullptr) factor *= static_cast<float>(*stored_factor.data);
  Floats<N> values = load<N>(y.row(row) + column);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] *= factor;
  store(y.row(row) + column, values);
}

template <typename T, int N>
__global__ void soft_cap_kernel(View<T> y, float cap, float inverse_cap) {
  const auto [row, column] = pack_position(blockIdx.x, threadIdx.x, y.columns, N);
  if (row >= y.rows) return;
  Floats<N> values = load<N>(y.row(row) + column);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = cap * quick_tanh(values[i] * inverse_cap);
  store(y.row(row) + column, values);
}

template <typename Action>
void with_any_curve(ops::ActivationKind kind, const Action& action) {
  if (kind == ops::ActivationKind::sigmoid) return action(Sigmoid{});
  if (kind == ops::ActivationKind::identity) return action(Identity{});
  with_curve(kind, action);
}

}  // namespace

void run(const ops::Rope& op, const LaunchContext& context) {
  const int64_t half = op.table.columns / 2, pairs = op.x.columns / op.head_size * half;
  const bool packed =
      std::gcd(half, op.head_size) % pack_width(op.x.dtype) == 0 && rows_aligned(op.x, op.table);
  with_access(op.x.dtype, packed, [&]<typename T, int N>(Access<T, N>) {
    launch("rope", op.adjacent ? adjacent_rope_kernel<T, N> : rope_kernel<T, N>,
           thread_per_pack(op.x.rows, pairs, N), context.stream, op.x, op.positions, op.table,
           op.backward ? -1.0F : 1.0F, pairs, op.head_size);
  });
}

void run(const ops::RepeatHeads& op, const LaunchContext& context) {
  const bool packed = std::gcd(op.shared.columns, op.head_size) % pack_width(op.heads.dtype) == 0 &&
                      rows_aligned(op.shared, op.heads);
  with_access(op.heads.dtype, packed, [&]<typename T, int N>(Access<T, N>) {
    const Geometry geometry = thread_per_pack(op.shared.rows, op.shared.columns, N);
    if (op.backward) {
      launch("sum_heads", sum_heads_kernel<T, N>, geometry, context.stream, op.shared, op.heads,
             op.head_size);
    } else {
      launch("repeat_heads", repeat_heads_kernel<T, N>, geometry, context.stream, op.shared, op.heads,
             op.head_size);
    }
  });
}

void run(const ops::Activation& op, const LaunchContext& context) {
  const bool packed = op.y.columns % pack_width(op.y.dtype) == 0 && rows_aligned(op.x, op.y, op.factor);
  with_access(op.y.dtype, packed, [&]<typename T, int N>(Access<T, N>) {
    with_any_curve(op.kind, [&]<typename Curve>(Curve) {
      launch("activation", activation_kernel<T, N, Curve>, thread_per_pack(op.y.rows, op.y.columns, N),
             context.stream, op.x, op.multiplier(), op.y);
    });
  });
}

void run(const ops::ActivationBackward& op, const LaunchContext& context) {
  const bool packed =
      op.dy.columns % pack_width(op.dy.dtype) == 0 && rows_aligned(op.x, op.dy, op.dx, op.factor, op.dfactor);
  with_access(op.dy.dtype, packed, [&]<typename T, int N>(Access<T, N>) {
    with_any_curve(op.kind, [&]<typename Curve>(Curve) {
      launch("activation_backward", activation_backward_kernel<T, N, Curve>,
             thread_per_pack(op.dy.rows, op.dy.columns, N), context.stream, op.x, op.multiplier(), op.dy,
             op.dx, op.d_multiplier());
    });
  });
}

bool launch_activation_with_maxima(const Op& first, const Op& second, const LaunchContext& context) {
  const auto* rows = std::get_if<ops::RowMaxima>(&second);
  const auto fuse = [&](const auto& op, ConstTensor dy, Tensor result, Tensor dups) {
    if (rows == nullptr || !same_matrix(rows->x, result) || !op.factor.empty()) return false;
    const int64_t columns = dy.empty() ? result.columns : dy.columns, width = pack_width(DType::bf16);
    if (columns % width != 0 || !rows_aligned(op.x, dy, result)) return false;
    with_curve(op.kind, [&]<typename Curve>(Curve) {
      launch(dy.empty() ? "activation" : "activation_backward",
             dy.empty() ? activation_with_maxima_kernel<Curve, false>
                        : activation_with_maxima_kernel<Curve, true>,
             {grid_of(result.rows), block_of(columns / width, kElementwiseThreads)}, context.stream, op.x,
             op.multiplier(), dy, result, dups, rows->maxima);
    });
    return true;
  };
  if (const auto* forward = std::get_if<ops::Activation>(&first)) return fuse(*forward, {}, forward->y, {});
  const auto* backward = std::get_if<ops::ActivationBackward>(&first);
  return backward != nullptr && fuse(*backward, backward->dy, backward->dx, backward->d_multiplier());
}

void run(const ops::Scale& op, const LaunchContext& context) {
  const bool packed = op.y.columns % pack_width(op.y.dtype) == 0 && rows_aligned(op.y);
  with_access(op.y.dtype, packed, [&]<typename T, int N>(Access<T, N>) {
    launch("scale", scale_kernel<T, N>, thread_per_pack(op.y.rows, op.y.columns, N), context.stream, op.y,
           op.factor, op.stored_factor);
  });
}

void run(const ops::SoftCap& op, const LaunchContext& context) {
  const bool packed = op.y.columns % pack_width(op.y.dtype) == 0 && rows_aligned(op.y);
  with_access(op.y.dtype, packed, [&]<typename T, int N>(Access<T, N>) {
    launch("soft_cap", soft_cap_kernel<T, N>, thread_per_pack(op.y.rows, op.y.columns, N), context.stream,
           op.y, op.cap, 1 / op.cap);
  });
}

void preload_elementwise() {
  for_each_curve([]<typename Curve>(Curve) {
    preload(activation_with_maxima_kernel<Curve, false>);
    preload(activation_with_maxima_kernel<Curve, true>);
  });
  for_each_access([]<typename T, int N>(Access<T, N>) {
    preload(rope_kernel<T, N>);
    preload(adjacent_rope_kernel<T, N>);
    preload(repeat_heads_kernel<T, N>);
    preload(sum_heads_kernel<T, N>);
    preload(scale_kernel<T, N>);
    preload(soft_cap_kernel<T, N>);
    const auto preload_activation = []<typename Curve>(Curve) {
      preload(activation_kernel<T, N, Curve>);
      preload(activation_backward_kernel<T, N, Curve>);
    };
    for_each_curve(preload_activation);
    preload_activation(Sigmoid{});
    preload_activation(Identity{});
  });
}

}  // namespace strata::cuda
