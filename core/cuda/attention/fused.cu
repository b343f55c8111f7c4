#include "core/cuda/attention/fused.h"

#include <algorithm>
#include <array>

#include "core/cuda/attention/fused_kernels.cuh"
#include "core/cuda/launch.cuh"
#include "core/cuda/reduce.cuh"

namespace strata::cuda::fused {
namespace {

// A head takes the first row that holds it. A Tiling is <key size, value size, a block's rows, a warp's rows,
// a step's columns, slices>: the largest that spills no register and fits in a GeForce's shared memory, twice
// if it has only four warps. The emulator refuses a kernel that needs more.
// clang-format off
const Kernels kPortableKernels[] = {
    //         forward                           backward_queries                  backward_keys
    kernels_of<Tiling< 64,  64, 128, 32, 64>,    Tiling< 64,  64, 128, 32, 32>,    Tiling< 64,  64, 128, 32, 32>>(),
    kernels_of<Tiling<128, 128, 128, 32, 32>,    Tiling<128, 128, 128, 16, 64>,    Tiling<128, 128, 128, 16, 64>>(),
    kernels_of<Tiling<192, 128, 128, 16, 64>,    Tiling<192, 128, 128, 16, 16>,    Tiling<192, 128, 128, 16, 16>>(),
    kernels_of<Tiling<256, 256, 128, 16, 32>,    Tiling<256, 256,  64, 16, 32>,    Tiling<256, 256,  64, 16, 32, 2>>(),
    kernels_of<Tiling<512, 512,  64, 16, 16, 2>, Tiling<512, 512,  32, 16, 16, 2>, Tiling<512, 512,  32, 16, 16, 4>>()};
// clang-format on

constexpr int64_t kLargestHead = 512;

// The faster first.
std::array<std::span<const Kernels>, 2> tables_for(const Gpu& gpu) {
  return {gpu.uses_wgmma ? hopper_kernels() : std::span<const Kernels>(), kPortableKernels};
}

const Kernels& kernels_for(const ops::AttentionShape& shape, const Gpu& gpu) {
  const auto holds = [&](const Kernels& row) {
    return shape.head_size <= row.key_size && shape.value_size <= row.value_size;
  };
  const auto [fast, portable] = tables_for(gpu);
  const auto found = std::ranges::find_if(fast, holds);
  return found != fast.end() ? *found : *std::ranges::find_if(portable, holds);
}

constexpr int kTermsThreads = 256;
constexpr int kTermsLanes = 8;  // for one query

// terms: [heads, T rounded up to whole tiles], with zeros for the rest.
__global__ void query_terms(View<const Bf16> y, View<const Bf16> dy, View<const float> log_sum_exp,
                            Shape shape, View<QueryTerms> terms) {
  const int64_t index = (int64_t{blockIdx.x} * kTermsThreads + threadIdx.x) / kTermsLanes;
  const int64_t token = index / shape.heads, head = index % shape.heads;
  const auto lane = static_cast<int>(threadIdx.x % kTermsLanes);
  float dot = 0;
  for (int i = lane * kBf16Pack; token < y.rows && i < shape.value_size; i += kTermsLanes * kBf16Pack) {
    const int64_t column = head * shape.value_size + i;
    const auto values = load<kBf16Pack>(y.row(token) + column),
               gradients = load<kBf16Pack>(dy.row(token) + column);
#pragma unroll
    for (int j = 0; j < kBf16Pack; ++j) dot += values[j] * gradients[j];
  }
  dot = warp_reduce(dot, Add(), kTermsLanes);
  if (lane == 0) terms.row(head)[token] = {token < y.rows ? log_sum_exp.row(token)[head] * kLog2E : 0, dot};
}

// shares: [T, kv_heads * parts * size]. total: [T, kv_heads * size]. A thread for each pack of it.
__global__ void sum_shares(View<const float> shares, int parts, int size, View<Bf16> total) {
  const Position at = pack_position(blockIdx.x, threadIdx.x, total.columns, kBf16Pack);
  if (at.row >= total.rows) return;
  const float* first = shares.row(at.row) + at.column / size * parts * size + at.column % size;
  Floats<kBf16Pack> sum{};
  add_packs(sum, 0, parts, 1, [&](int64_t part) { return load_pack<kBf16Pack>(first + part * size); });
  store(total.row(at.row) + at.column, sum);
}

// Tiles of keys differ much in their work, so it takes this many blocks to keep a GPU evenly busy.
int64_t wanted_blocks(const Gpu& gpu) {
  return 8 * int64_t{gpu.multiprocessors};
}

// See backward_keys. A single tile of tokens is too little work to gain from two more launches.
int64_t parts_of_group(const ops::AttentionBackward& op, int block_rows, const Gpu& gpu) {
  if (op.k.rows <= kMostRows) return 1;
  const int64_t group = op.shape.heads / op.shape.kv_heads;
  const int64_t wanted = divide_up(wanted_blocks(gpu), divide_up(op.k.rows, block_rows) * op.shape.kv_heads);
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
  const auto& kernel = kernels_for(op.shape, context.gpu).forward_pass;
  launch("fused_attention", kernel.function, kernel.blocks_for(op.q.rows, op.shape.heads), context.stream,
         op.q, op.k, op.v, op.sinks, op.documents.offsets, Shape(op.shape), op.y, op.log_sum_exp);
}

void run(const ops::AttentionBackward& op, const LaunchContext& context) {
  const Shape shape(op.shape);
  const Kernels& kernels = kernels_for(op.shape, context.gpu);
  ScratchSpace scratch(context.scratch);
  const Tensor terms = take_terms(op, scratch);
  launch("query_terms", query_terms,
         {grid_of(terms.elements() * kTermsLanes / kTermsThreads), dim3(kTermsThreads)}, context.stream, op.y,
         op.dy, op.log_sum_exp, shape, terms);
  launch("backward_queries", kernels.queries.function, kernels.queries.blocks_for(op.q.rows, shape.heads),
         context.stream, op.q, op.k, op.v, op.dy, terms, op.documents.offsets, shape, op.dq);

  const auto parts = static_cast<int>(parts_of_group(op, kernels.keys.rows, context.gpu));
  const Tensor dk_shares = scratch.take(DType::f32, parts > 1 ? op.k.rows : 0, parts * op.k.columns);
  const Tensor dv_shares = scratch.take(DType::f32, parts > 1 ? op.v.rows : 0, parts * op.v.columns);
  launch("backward_keys", kernels.keys.function,
         kernels.keys.blocks_for(op.k.rows, op.shape.kv_heads * parts), context.stream, op.q, op.k, op.v,
         op.dy, terms, op.documents.offsets, shape, parts, op.dk, op.dv, dk_shares, dv_shares);
  if (parts == 1) return;
  launch("sum_shares", sum_shares, thread_per_pack(op.dk.rows, op.dk.columns, kBf16Pack), context.stream,
         dk_shares, parts, shape.key_size, op.dk);
  launch("sum_shares", sum_shares, thread_per_pack(op.dv.rows, op.dv.columns, kBf16Pack), context.stream,
         dv_shares, parts, shape.value_size, op.dv);
}

// Fewer tokens may take more parts, but groups are never split into twice the wanted blocks.
int64_t scratch_bytes(const ops::AttentionBackward& op, const Gpu& gpu) {
  const ops::AttentionShape& shape = op.shape;
  ScratchSpace scratch;
  take_terms(op, scratch);
  if (shape.heads == shape.kv_heads) return scratch.used_bytes();
  const int64_t shares =
      std::min(op.q.rows * shape.heads, 2 * wanted_blocks(gpu) * kernels_for(shape, gpu).keys.rows);
  for (const int64_t size : {shape.head_size, shape.value_size}) scratch.take(DType::f32, shares, size);
  return scratch.used_bytes();
}

void preload_kernels(const Gpu& gpu) {
  preload(query_terms);
  preload(sum_shares);
  for (const std::span<const Kernels> table : tables_for(gpu)) {
    for (const Kernels& row : table) {
      preload(row.forward_pass.function, row.forward_pass.shared_bytes);
      preload(row.queries.function, row.queries.shared_bytes);
      preload(row.keys.function, row.keys.shared_bytes);
    }
  }
}

}  // namespace strata::cuda::fused
