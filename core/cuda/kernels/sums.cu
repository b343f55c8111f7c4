// Sums over many rows or elements. Blocks sum fixed chunks, and a second launch sums the blocks' results,
// unless there is only one chunk.

#include <algorithm>

#include "core/cuda/kernels/kernels.h"
#include "core/cuda/launch.cuh"
#include "core/cuda/pack.cuh"
#include "core/cuda/reduce.cuh"

namespace strata::cuda {
namespace {

constexpr int kSumThreads = 256;
constexpr int kSumWidth = 4;
constexpr int64_t kChunkElements = 16384;

// A thread adds the same elements in the same order, whether or not it can load them as packs.
__global__ void sum_chunks_kernel(View<const float> x, View<double> sums, bool squares, bool aligned,
                                  bool accumulate) {
  const int64_t first = blockIdx.x * kChunkElements;
  const int count = static_cast<int>(std::min(x.columns - first, int64_t{kChunkElements}));
  const int packed = aligned ? count - count % kSumWidth : 0;
  const float* chunk = x.data + first;
  double sum = 0;
  const auto add = [&](double value) { sum += squares ? value * value : value; };

  int at = threadIdx.x * kSumWidth;
#pragma unroll 4
  for (; at < packed; at += blockDim.x * kSumWidth) {
    const Floats<kSumWidth> values = load<kSumWidth>(chunk + at);
#pragma unroll
    for (int i = 0; i < kSumWidth; ++i) add(values[i]);
  }
  for (; at < count; at += blockDim.x * kSumWidth) {
    for (int i = at; i < std::min(at + kSumWidth, count); ++i) add(chunk[i]);
  }
  sum = block_reduce(sum, Add{});
  if (threadIdx.x == 0) sums.data[blockIdx.x] = accumulate ? sums.data[blockIdx.x] + sum : sum;
}

__global__ void sum_total_kernel(View<const double> sums, View<double> total, bool accumulate) {
  double sum = 0;
  for (int64_t at = threadIdx.x; at < sums.columns; at += blockDim.x) sum += sums.data[at];
  sum = block_reduce(sum, Add{});
  if (threadIdx.x == 0) *total.data = accumulate ? *total.data + sum : sum;
}

constexpr int kStripPacks = 8;  // 128 bytes of each row
constexpr int kStripThreads = 512;
constexpr int64_t kChunkRows = 1024;

// A block sums one strip of columns over one chunk of rows, into that chunk's row of [sums | more_sums].
template <typename T, int N>
__global__ void __launch_bounds__(kStripThreads)
    sum_columns_kernel(View<const T> x, View<float> sums, View<float> more_sums, int64_t chunk_rows,
                       bool accumulate) {
  constexpr unsigned strip_columns = kStripPacks * N;
  __shared__ float by_warp[kStripThreads / kWarpSize][strip_columns];
  const auto strips = static_cast<unsigned>(divide_up(x.columns, strip_columns));
  const int64_t chunk = blockIdx.x / strips;
  const int64_t strip_start = int64_t{blockIdx.x % strips} * strip_columns;
  const unsigned in_strip = threadIdx.x % kStripPacks * N;

  Floats<N> sum{};
  const int64_t end = strip_start + in_strip < x.columns ? std::min(x.rows, (chunk + 1) * chunk_rows) : 0;
  const int64_t step = blockDim.x / kStripPacks;
  add_packs(sum, chunk * chunk_rows + threadIdx.x / kStripPacks, end, step,
            [&](int64_t row) { return load_pack<N>(x.row(row) + strip_start + in_strip); });
#pragma unroll
  for (int i = 0; i < N; ++i) {
    for (int distance = kStripPacks; distance < kWarpSize; distance *= 2) {
      sum[i] += __shfl_xor_sync(0xffffffffU, sum[i], distance);
    }
    if (threadIdx.x % kWarpSize < kStripPacks) by_warp[threadIdx.x / kWarpSize][in_strip + i] = sum[i];
  }
  __syncthreads();

  for (unsigned i = threadIdx.x; i < strip_columns && strip_start + i < x.columns; i += blockDim.x) {
    float total = 0;
    for (unsigned warp = 0; warp < blockDim.x / kWarpSize; ++warp) total += by_warp[warp][i];
    const int64_t column = strip_start + i;
    float& result =
        column < sums.columns ? sums.row(chunk)[column] : more_sums.row(chunk)[column - sums.columns];
    result = accumulate ? result + total : total;
  }
}

// The sums have a row for each chunk.
void sum_column_chunks(const ConstTensor& x, const Tensor& sums, const Tensor& more_sums, bool accumulate,
                       cudaStream_t stream) {
  const int64_t chunks = std::max(sums.rows, more_sums.rows);
  const int64_t chunk_rows = divide_up(x.rows, chunks);
  const dim3 block = block_of(divide_up(chunk_rows, 8) * kStripPacks, kStripThreads);
  const bool packed = x.columns % pack_width(x.dtype) == 0 && rows_aligned(x);
  with_access(x.dtype, packed, [&]<typename T, int N>(Access<T, N>) {
    const Geometry geometry{grid_of(chunks * divide_up(x.columns, kStripPacks * N)), block};
    launch("sum_columns", sum_columns_kernel<T, N>, geometry, stream, x, sums, more_sums, chunk_rows,
           accumulate);
  });
}

}  // namespace

void run(const ops::Sum& op, const LaunchContext& context) {
  const int64_t chunks = divide_up(op.x.elements(), kChunkElements);
  const bool one_launch = chunks == 1;
  const Tensor sums = one_launch ? op.total : ScratchSpace(context.scratch).take(DType::f64, 1, chunks);
  if (chunks > 0) {
    const Geometry geometry{grid_of(chunks), block_of(divide_up(op.x.columns, 16 * kSumWidth), kSumThreads)};
    launch("sum_chunks", sum_chunks_kernel, geometry, context.stream, op.x, sums, op.squares,
           rows_aligned(op.x), one_launch && op.accumulate);
  }
  if (one_launch) return;
  launch("sum_total", sum_total_kernel, {grid_of(1), block_of(chunks, kSumThreads)}, context.stream, sums,
         op.total, op.accumulate);
}

int64_t scratch_bytes(const ops::Sum& op, const Gpu& /*gpu*/) {
  return ScratchSpace::cost(divide_up(op.x.elements(), kChunkElements) * size_of(DType::f64));
}

void sum_columns(const ConstTensor& x, const Tensor& totals, const Tensor& more_totals, bool accumulate,
                 ScratchSpace scratch, cudaStream_t stream) {
  if (x.rows <= kChunkRows) return sum_column_chunks(x, totals, more_totals, accumulate, stream);
  const Tensor by_chunk = scratch.take(DType::f32, divide_up(x.rows, kChunkRows), x.columns);
  sum_column_chunks(x, by_chunk, {}, false, stream);
  sum_column_chunks(by_chunk, totals, more_totals, accumulate, stream);
}

int64_t sum_columns_scratch_bytes(int64_t rows, int64_t columns) {
  return rows <= kChunkRows ? 0
                            : ScratchSpace::cost(divide_up(rows, kChunkRows) * columns * size_of(DType::f32));
}

void preload_sums() {
  preload(sum_chunks_kernel);
  preload(sum_total_kernel);
  for_each_access([]<typename T, int N>(Access<T, N>) { preload(sum_columns_kernel<T, N>); });
}

}  // namespace strata::cuda
