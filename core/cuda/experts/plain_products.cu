// The grouped products without tensor cores, for any dtype and alignment, and the gradient of their bias.

#include "core/cuda/experts/experts.h"
#include "core/cuda/experts/products.cuh"
#include "core/cuda/launch.cuh"

namespace strata::cuda {
namespace {

using namespace experts;

// A block sums a square tile, and each of its threads a square of that.
constexpr int kSide = 64, kOwnSide = 4, kStepDepth = 16;
constexpr int kThreadsAcross = kSide / kOwnSide, kThreads = kThreadsAcross * kThreadsAcross;
constexpr int kResidentBlocks = 4;

// One step of a factor. The padding spreads a column over the banks.
struct alignas(kPackBytes) Factor {
  float values[kStepDepth][kSide + kOwnSide];

  // Takes element(line, k) of the first `lines` and `depth`. Adjacent threads read adjacent addresses.
  template <typename Element>
  __device__ __forceinline__ void fill(bool depth_in_rows, int lines, int depth, const Element& element) {
    for (auto i = static_cast<int>(threadIdx.x); i < kSide * kStepDepth; i += kThreads) {
      const int line = depth_in_rows ? i % kSide : i / kStepDepth,
                k = depth_in_rows ? i / kSide : i % kStepDepth;
      if (line < lines && k < depth) values[k][line] = static_cast<float>(element(line, k));
    }
  }
};

// Calls write(row, column, the sum over k of a(row, k) * b(column, k)) for each element of the tile.
template <typename A, typename B, typename Write>
__device__ __forceinline__ void multiply_tile(const Place& place, int column_end, bool a_depth_in_rows,
                                              const A& a, bool b_depth_in_rows, const B& b,
                                              const Write& write) {
  auto* factors = static_cast<Factor*>(dynamic_shared_memory());
  const int rows = place.row_end - place.row, columns = column_end - place.column;
  const int top = static_cast<int>(threadIdx.x) / kThreadsAcross * kOwnSide,
            left = static_cast<int>(threadIdx.x) % kThreadsAcross * kOwnSide;
  float sums[kOwnSide][kOwnSide] = {};
  for (int first = place.depth_begin; first < place.depth_end; first += kStepDepth) {
    const int depth = min(kStepDepth, place.depth_end - first);
    factors[0].fill(a_depth_in_rows, rows, depth,
                    [&](int line, int k) { return a(place.row + line, first + k); });
    factors[1].fill(b_depth_in_rows, columns, depth,
                    [&](int line, int k) { return b(place.column + line, first + k); });
    __syncthreads();
    for (int k = 0; k < depth && top < rows && left < columns; ++k) {
      const auto down = load<kOwnSide>(&factors[0].values[k][top]),
                 across = load<kOwnSide>(&factors[1].values[k][left]);
#pragma unroll
      for (int i = 0; i < kOwnSide; ++i) {
#pragma unroll
        for (int j = 0; j < kOwnSide; ++j) sums[i][j] += down[i] * across[j];
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kOwnSide; ++i) {
#pragma unroll
    for (int j = 0; j < kOwnSide; ++j) {
      if (top + i < rows && left + j < columns)
        write(place.row + top + i, place.column + left + j, sums[i][j]);
    }
  }
}

template <typename T>
__global__ void grouped_linear_kernel(GroupedProduct<T> op, bool backward) {
  for (auto tile = static_cast<int>(blockIdx.x);; tile += static_cast<int>(gridDim.x)) {
    const Place place = op.template find<kSide, kSide>(tile);
    if (!place.exists()) return;
    const T* weight = op.weight_of(place.expert);
    multiply_tile(
        place, op.columns, false, [&](int row, int k) { return op.x.row(op.row_of_x(row))[k]; }, backward,
        [&](int64_t column, int64_t k) {
          return weight[backward ? k * op.columns + column : column * op.depth + k];
        },
        [&](int row, int column, float sum) {
          T& y = op.y.row(row)[column];
          sum *= op.scale;
          if (op.bias.data != nullptr)
            sum += static_cast<float>(op.bias.data[place.expert * op.columns + column]);
          y = static_cast<T>(op.accumulate ? sum + static_cast<float>(y) : sum);
        });
  }
}

template <typename T>
__global__ void grouped_weights_kernel(GroupedGradient<T> op) {
  if (!op.find_work()) return;
  for (auto tile = static_cast<int>(blockIdx.x);; tile += static_cast<int>(gridDim.x)) {
    const Place place = op.template find<kSide, kSide>(tile);
    if (!place.exists()) return;
    if (op.leaves_alone(place)) continue;
    multiply_tile(
        place, op.columns, true,
        [&](int output, int row) { return op.dy.row(op.gathers_dy ? op.rows.token(row) : row)[output]; },
        true, [&](int column, int row) { return op.x.row(op.gathers_x ? op.rows.token(row) : row)[column]; },
        [&](int output, int column, float sum) {
          float& total = op.result_row(place.expert, output)[column];
          total = op.accumulate ? total + sum : sum;
        });
  }
}

constexpr int kStripPacks = 8, kRowsAtOnce = kThreads / kStripPacks;

// A block sums a strip of one expert's columns.
template <typename T, int N>
__global__ void grouped_bias_kernel(Rows rows, View<const T> dy, bool gathers, View<const float> weights,
                                    View<float> dbias, bool accumulate) {
  constexpr int strip = kStripPacks * N;
  __shared__ float sums[kRowsAtOnce][strip];
  const int thread = static_cast<int>(threadIdx.x), columns = static_cast<int>(dbias.columns) / rows.experts;
  const int strips = static_cast<int>(gridDim.x) / rows.experts;
  const int expert = static_cast<int>(blockIdx.x) / strips,
            first = static_cast<int>(blockIdx.x) % strips * strip;
  const int begin = rows.start(expert), end = rows.start(expert + 1), in_strip = thread % kStripPacks * N;
  if (accumulate && begin == end) return;
  Floats<N> sum{};
#pragma unroll 4
  for (int row = first + in_strip < columns ? begin + thread / kStripPacks : end; row < end;
       row += kRowsAtOnce) {
    const Floats<N> values = load<N>(dy.row(gathers ? rows.token(row) : row) + first + in_strip);
    const float weight = weights.data != nullptr ? rows.of_route(weights, row) : 1;
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i] += weight * values[i];
  }
#pragma unroll
  for (int i = 0; i < N; ++i) sums[thread / kStripPacks][in_strip + i] = sum[i];
  __syncthreads();
  if (thread >= strip || first + thread >= columns) return;
  float total = 0;
  for (const auto& part : sums) total += part[thread];
  float& result = dbias.data[expert * columns + first + thread];
  result = accumulate ? result + total : total;
}

template <typename Operands>
Geometry geometry_for(const Operands& operands, const Gpu& gpu) {
  return {grid_for(operands.most_tiles(kSide, kSide), kResidentBlocks * gpu.multiprocessors), dim3(kThreads),
          2 * sizeof(Factor)};
}

void sum_bias(const ops::GroupedLinearBackwardWeights& op, cudaStream_t stream) {
  with_access(op.dy.dtype, in_whole_packs(op.dy), [&]<typename T, int N>(Access<T, N>) {
    launch("grouped_bias", grouped_bias_kernel<T, N>,
           {grid_of(op.rows.experts() * divide_up(op.dy.columns, kStripPacks * N)), dim3(kThreads)}, stream,
           op.rows, op.dy, op.gathers_dy, op.weights, op.dbias, op.accumulate);
  });
}

}  // namespace

void run(const ops::GroupedLinear& op, const LaunchContext& context) {
  if (launch_on_tensor_cores(op, context)) return;
  with_element(op.y.dtype, [&]<typename T>(Access<T, 1>) {
    const GroupedProduct<T> operands(op);
    launch("plain_grouped_linear", grouped_linear_kernel<T>, geometry_for(operands, context.gpu),
           context.stream, operands, op.backward);
  });
}

void run(const ops::GroupedLinearBackwardWeights& op, const LaunchContext& context) {
  if (!op.dbias.empty()) sum_bias(op, context.stream);
  if (op.dweight.empty() || launch_on_tensor_cores(op, context)) return;
  with_element(op.dy.dtype, [&]<typename T>(Access<T, 1>) {
    const GroupedGradient<T> operands(op);
    launch("plain_grouped_weights", grouped_weights_kernel<T>, geometry_for(operands, context.gpu),
           context.stream, operands);
  });
}

void preload_plain_products() {
  for_each_access([]<typename T, int N>(Access<T, N>) {
    preload(grouped_linear_kernel<T>);
    preload(grouped_weights_kernel<T>);
    preload(grouped_bias_kernel<T, N>);
  });
}

}  // namespace strata::cuda
