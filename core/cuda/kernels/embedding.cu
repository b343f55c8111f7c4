// The backward pass needs no atomics: it sorts the tokens by id, and one thread adds each id's rows in order.
// So that a very frequent id cannot hold up the rest, the sorted list is cut into pieces, and whatever
// continues an id from the piece before is summed ahead, in parallel.

#include <algorithm>

#include "core/cuda/kernels/kernels.h"
#include "core/cuda/launch.cuh"
#include "core/cuda/pack.cuh"

namespace strata::cuda {
namespace {

constexpr int64_t kSortTokens = 16384;  // sorted at once, since the sort's work grows with the square
constexpr int kSortThreads = 128;
constexpr int kPieceTokens = 64;

template <typename T, int N>
__global__ void embedding_kernel(View<const int32_t> ids, View<const T> table, View<T> y, bool accumulate,
                                 Range held) {
  const auto [token, column] = pack_position(blockIdx.x, threadIdx.x, y.columns, N);
  if (token >= y.rows) return;
  const int64_t row = ids.data[token] - held.first;
  Floats<N> values = row >= 0 && row < held.count ? load<N>(table.row(row) + column) : Floats<N>{};
  if (accumulate) values += load<N>(y.row(token) + column);
  store(y.row(token) + column, values);
}

// A stable sort: each token counts those that go before it. order[place] is the token at a place in the
// sorted list, and ends[place] is the place just past the last token with its id.
__global__ void sort_tokens_kernel(View<const int32_t> ids, View<int32_t> order, View<int32_t> ends) {
  const int tokens = static_cast<int>(ids.columns);
  const int token = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  if (token >= tokens) return;
  const int32_t id = ids.data[token];
  int place = 0;
  int end = 0;
#pragma unroll 16
  for (int other = 0; other < tokens; ++other) {
    const int32_t other_id = ids.data[other];
    place += other_id < id + (other < token ? 1 : 0) ? 1 : 0;
    end += other_id <= id ? 1 : 0;
  }
  order.data[place] = token;
  ends.data[place] = end;
}

__device__ bool starts_id(const View<const int32_t>& ends, int64_t place) {
  return place == 0 || ends.data[place - 1] == place;
}

// The sum of dy from `place` to the end of its id or of its piece.
template <int N, typename T>
__device__ Floats<N> sum_in_piece(const View<const T>& dy, const View<const int32_t>& order,
                                  const View<const int32_t>& ends, int64_t place, int64_t column) {
  const int64_t end = std::min<int64_t>(ends.data[place], round_up(place + 1, kPieceTokens));
  Floats<N> sum{};
  add_packs(sum, place, end, 1, [&](int64_t at) { return load_pack<N>(dy.row(order.data[at]) + column); });
  return sum;
}

template <typename T, int N>
__global__ void sum_continuations_kernel(View<const T> dy, View<const int32_t> order,
                                         View<const int32_t> ends, View<float> continuations) {
  const auto [piece, column] = pack_position(blockIdx.x, threadIdx.x, dy.columns, N);
  if (piece >= continuations.rows || starts_id(ends, piece * kPieceTokens)) return;
  store(continuations.row(piece) + column, sum_in_piece<N>(dy, order, ends, piece * kPieceTokens, column));
}

template <typename T, int N>
__global__ void embedding_backward_kernel(View<const int32_t> ids, View<const T> dy,
                                          View<const int32_t> order, View<const int32_t> ends,
                                          View<const float> continuations, View<float> dtable,
                                          int32_t skipped_id, Range held) {
  const Position at = pack_position(blockIdx.x, threadIdx.x, dy.columns, N);
  const int64_t place = at.row;
  if (place >= dy.rows || !starts_id(ends, place)) return;
  const int32_t id = ids.data[order.data[place]];
  if (id == skipped_id || id < held.first || id >= held.first + held.count) return;
  float* gradient = dtable.row(id - held.first) + at.column;
  const Floats<N> earlier = load<N>(gradient);
  Floats<N> sum = sum_in_piece<N>(dy, order, ends, place, at.column);
  add_packs(sum, place / kPieceTokens + 1, divide_up(ends.data[place], kPieceTokens), 1,
            [&](int64_t piece) { return load_pack<N>(continuations.row(piece) + at.column); });
  sum += earlier;
  store(gradient, sum);
}

void add_sorted(const ops::EmbeddingBackward& op, const LaunchContext& context) {
  const int64_t tokens = op.dy.rows;
  const int64_t width = op.dy.columns;
  ScratchSpace scratch(context.scratch);
  const Tensor order = scratch.take(DType::i32, 1, tokens);
  const Tensor ends = scratch.take(DType::i32, 1, tokens);
  const Tensor continuations = scratch.take(DType::f32, divide_up(tokens, kPieceTokens), width);

  launch("sort_tokens", sort_tokens_kernel, {grid_of(divide_up(tokens, kSortThreads)), dim3(kSortThreads)},
         context.stream, op.ids, order, ends);
  const bool packed = width % pack_width(op.dy.dtype) == 0 && rows_aligned(op.dy, op.dtable);
  with_access(op.dy.dtype, packed, [&]<typename T, int N>(Access<T, N>) {
    launch("sum_continuations", sum_continuations_kernel<T, N>, thread_per_pack(continuations.rows, width, N),
           context.stream, op.dy, order, ends, continuations);
    launch("embedding_backward", embedding_backward_kernel<T, N>, thread_per_pack(tokens, width, N),
           context.stream, op.ids, op.dy, order, ends, continuations, op.dtable, op.skipped_id,
           op.held.value_or(Range{0, op.dtable.rows}));
  });
}

}  // namespace

void run(const ops::Embedding& op, const LaunchContext& context) {
  const bool packed = op.y.columns % pack_width(op.y.dtype) == 0 && rows_aligned(op.table, op.y);
  with_access(op.y.dtype, packed, [&]<typename T, int N>(Access<T, N>) {
    launch("embedding", embedding_kernel<T, N>, thread_per_pack(op.y.rows, op.y.columns, N), context.stream,
           op.ids, op.table, op.y, op.accumulate, op.held.value_or(Range{0, op.table.rows}));
  });
}

void run(const ops::EmbeddingBackward& op, const LaunchContext& context) {
  for (int64_t first = 0; first < op.dy.rows; first += kSortTokens) {
    const int64_t count = std::min(kSortTokens, op.dy.rows - first);
    ops::EmbeddingBackward part = op;
    part.ids = op.ids.slice_columns(first, count);
    part.dy = op.dy.slice_rows(first, count);
    add_sorted(part, context);
  }
}

int64_t scratch_bytes(const ops::EmbeddingBackward& op, const Gpu& /*gpu*/) {
  const int64_t tokens = std::min(kSortTokens, op.dy.rows);
  return 2 * ScratchSpace::cost(tokens * size_of(DType::i32)) +
         ScratchSpace::cost(divide_up(tokens, kPieceTokens) * op.dy.columns * size_of(DType::f32));
}

void preload_embedding() {
  preload(sort_tokens_kernel);
  for_each_access([]<typename T, int N>(Access<T, N>) {
    preload(embedding_kernel<T, N>);
    preload(sum_continuations_kernel<T, N>);
    preload(embedding_backward_kernel<T, N>);
  });
}

}  // namespace strata::cuda
