#include "core/cuda/attention/fused.h"

#include <algorithm>
#include <tuple>

#include "core/cuda/attention/fused_backward.cuh"
#include "core/cuda/attention/fused_forward.cuh"
#include "core/cuda/launch.cuh"

namespace strata::cuda::fused {
namespace {

template <typename ForwardTiles, typename QueriesTiles, typename KeysTiles>
struct Kernels {
  using Forward = ForwardTiles;
  using Queries = QueriesTiles;
  using Keys = KeysTiles;
};

// A head takes the first row that holds it. A Tiling is <key size, value size, a block's rows, a warp's rows,
// a step's columns, slices>: the largest that spills no register and fits in kMostSharedBytes, or twice in a
// GeForce's multiprocessor if it has only four warps.
// clang-format off
using AllKernels = std::tuple<
    //      forward                           backward_queries                  backward_keys
    Kernels<Tiling< 64,  64, 128, 32, 64>,    Tiling< 64,  64, 128, 32, 32>,    Tiling< 64,  64, 128, 32, 32>>,
    Kernels<Tiling<128, 128, 128, 32, 32>,    Tiling<128, 128, 128, 16, 64>,    Tiling<128, 128, 128, 16, 64>>,
    Kernels<Tiling<192, 128, 128, 16, 64>,    Tiling<192, 128, 128, 16, 16>,    Tiling<192, 128, 128, 16, 16>>,
    Kernels<Tiling<256, 256, 128, 16, 32>,    Tiling<256, 256,  64, 16, 32>,    Tiling<256, 256,  64, 16, 32, 2>>,
    Kernels<Tiling<512, 512,  64, 16, 16, 2>, Tiling<512, 512,  32, 16, 16, 2>, Tiling<512, 512,  32, 16, 16, 4>>>;
// clang-format on

constexpr int64_t kLargestHead = 512;
constexpr int64_t kMostRows = 128;  // of any block; its rows and steps divide this

// Calls action(Kernels) for one row after another, until it returns true.
template <typename Action>
void find_kernels(const Action& action) {
  std::apply([&](auto... kernels) { (action(kernels) || ...); }, AllKernels{});
}

template <typename Action>
void with_kernels(const ops::AttentionShape& shape, const Action& action) {
  find_kernels([&]<typename Row>(Row row) {
    const bool holds =
        shape.head_size <= Row::Forward::kKeySize && shape.value_size <= Row::Forward::kValueSize;
    if (holds) action(row);
    return holds;
  });
}

template <template <typename> typename Shared, typename Tiles>
Geometry blocks_for(int64_t tokens, int64_t heads) {
  static_assert(sizeof(Shared<Tiles>) <= kMostSharedBytes && kMostRows % Tiles::kRows == 0);
  return {grid_of(divide_up(tokens, Tiles::kRows) * heads), dim3(Tiles::kThreads), sizeof(Shared<Tiles>)};
}

// Tiles of keys differ much in their work, so it takes this many blocks to keep a GPU evenly busy.
int64_t wanted_blocks(const Gpu& gpu) {
  return 8 * int64_t{gpu.multiprocessors};
}

// See backward_keys. A single tile of tokens is too little work to gain from two more launches.
template <typename Tiles>
int64_t parts_of_group(const ops::AttentionBackward& op, const Gpu& gpu) {
  if (op.k.rows <= kMostRows) return 1;
  const int64_t group = op.shape.heads / op.shape.kv_heads;
  const int64_t wanted =
      divide_up(wanted_blocks(gpu), divide_up(op.k.rows, Tiles::kRows) * op.shape.kv_heads);
  return divide_up(group, divide_up(group, wanted));  // the fewest whose largest is no larger
}

// [heads, padded T] of QueryTerms, which are as large as a double.
Tensor take_terms(const ops::AttentionBackward& op, ScratchSpace& scratch) {
  static_assert(sizeof(QueryTerms) == sizeof(double));
  return scratch.take(DType::f64, op.shape.heads, round_up(op.q.rows, kMostRows));
}

}  // namespace

std::string refusal(const ops::AttentionShape& shape, DType dtype) {
  if (dtype != DType::bf16) return "tensor cores take bf16";
  for (const int64_t size : {shape.head_size, shape.value_size}) {
    if (size > kLargestHead || size % kBf16Pack != 0)
      return fmt::format("a head of {} is not a multiple of {} up to {}", size, kBf16Pack, kLargestHead);
  }
  return shape.scale > 0 ? "" : "the scale is not positive";
}

void run(const ops::Attention& op, const LaunchContext& context) {
  with_kernels(op.shape, [&]<typename Row>(Row) {
    using Tiles = typename Row::Forward;
    launch("fused_attention", forward<Tiles>, blocks_for<ForwardShared, Tiles>(op.q.rows, op.shape.heads),
           context.stream, op.q, op.k, op.v, op.sinks, op.documents.offsets, Shape(op.shape), op.y,
           op.log_sum_exp);
  });
}

void run(const ops::AttentionBackward& op, const LaunchContext& context) {
  const Shape shape(op.shape);
  ScratchSpace scratch(context.scratch);
  const Tensor terms = take_terms(op, scratch);
  launch("query_terms", query_terms,
         {grid_of(terms.elements() * kTermsLanes / kTermsThreads), dim3(kTermsThreads)}, context.stream, op.y,
         op.dy, op.log_sum_exp, shape, terms);

  with_kernels(op.shape, [&]<typename Row>(Row) {
    using Queries = typename Row::Queries;
    launch("backward_queries", backward_queries<Queries>,
           blocks_for<QueriesShared, Queries>(op.q.rows, shape.heads), context.stream, op.q, op.k, op.v,
           op.dy, terms, op.documents.offsets, shape, op.dq);

    using Keys = typename Row::Keys;
    const auto parts = static_cast<int>(parts_of_group<Keys>(op, context.gpu));
    const Tensor dk_shares = scratch.take(DType::f32, parts > 1 ? op.k.rows : 0, parts * op.k.columns);
    const Tensor dv_shares = scratch.take(DType::f32, parts > 1 ? op.v.rows : 0, parts * op.v.columns);
    launch("backward_keys", backward_keys<Keys>,
           blocks_for<KeysShared, Keys>(op.k.rows, op.shape.kv_heads * parts), context.stream, op.q, op.k,
           op.v, op.dy, terms, op.documents.offsets, shape, parts, op.dk, op.dv, dk_shares, dv_shares);
    if (parts == 1) return;
    launch("sum_shares", sum_shares, thread_per_pack(op.dk.rows, op.dk.columns, kBf16Pack), context.stream,
           dk_shares, parts, shape.key_size, op.dk);
    launch("sum_shares", sum_shares, thread_per_pack(op.dv.rows, op.dv.columns, kBf16Pack), context.stream,
           dv_shares, parts, shape.value_size, op.dv);
  });
}

// Fewer tokens may take more parts, but groups are never split into twice the wanted blocks.
int64_t scratch_bytes(const ops::AttentionBackward& op, const Gpu& gpu) {
  const ops::AttentionShape& shape = op.shape;
  ScratchSpace scratch;
  take_terms(op, scratch);
  if (shape.heads == shape.kv_heads) return scratch.used_bytes();
  with_kernels(shape, [&]<typename Row>(Row) {
    const int64_t shares = std::min(op.q.rows * shape.heads, 2 * wanted_blocks(gpu) * Row::Keys::kRows);
    for (const int64_t size : {shape.head_size, shape.value_size}) scratch.take(DType::f32, shares, size);
  });
  return scratch.used_bytes();
}

void preload_kernels() {
  preload(query_terms);
  preload(sum_shares);
  find_kernels([]<typename Row>(Row) {
    preload(forward<typename Row::Forward>, sizeof(ForwardShared<typename Row::Forward>));
    preload(backward_queries<typename Row::Queries>, sizeof(QueriesShared<typename Row::Queries>));
    preload(backward_keys<typename Row::Keys>, sizeof(KeysShared<typename Row::Keys>));
    return false;
  });
}

}  // namespace strata::cuda::fused
