// Chooses and launches the norms' kernels. norm_kernels.cuh explains runs and thread groups.

#include <algorithm>
#include <bit>
#include <type_traits>
#include <variant>

#include "core/cuda/kernels/kernels.h"
#include "core/cuda/kernels/norm_kernels.cuh"
#include "core/cuda/launch.cuh"

namespace strata::cuda {
namespace {

using namespace norm;

constexpr int kSmallBlockThreads = 128;  // small groups share a block of about this size

template <typename NormOp>
Runs runs_of(const NormOp& op) {
  const int64_t width = op.width;
  STRATA_CHECK(width <= kMaxRowColumns);
  return {.count = op.x.elements() / width,
          .per_row = op.x.columns / width,
          .width = static_cast<int>(width),
          .inverse_width = 1.0F / static_cast<float>(width),
          .epsilon = op.epsilon,
          .offset = op.offset,
          .centered = op.kind == ops::NormKind::layer};
}

bool is_wide(const Runs& runs, int pack_width) {
  return runs.width > kMaxGroupThreads * kHeldPacks * pack_width;
}

// A group for each run.
Geometry forward_geometry(const Runs& runs, int64_t pack_width) {
  const auto wanted = static_cast<unsigned>(divide_up(runs.width, pack_width * kHeldPacks));
  const unsigned threads = wanted < kWarpSize ? std::bit_ceil(wanted) : block_of(wanted, kMaxGroupThreads).x;
  const unsigned groups = std::max(1U, kSmallBlockThreads / threads);
  return {grid_of(divide_up(runs.count, groups)), dim3(threads, groups)};
}

// No more groups than the GPU runs at once: the launch bounds leave registers for kMaxGroupThreads threads.
Geometry backward_geometry(const Runs& runs, int64_t pack_width, const Gpu& gpu) {
  Geometry geometry = forward_geometry(runs, pack_width);
  const unsigned resident = kMaxGroupThreads / (geometry.block.x * geometry.block.y) * gpu.multiprocessors;
  geometry.grid.x = std::min(geometry.grid.x, resident);
  return geometry;
}

int64_t groups_in(const Geometry& geometry) {
  return int64_t{geometry.grid.x} * geometry.block.y;
}

bool is_packed(const ops::Norm& op) {
  return op.width % pack_width(op.x.dtype) == 0 && rows_aligned(op.x, op.weight, op.bias, op.y);
}

bool is_packed(const ops::NormBackward& op) {
  return op.width % pack_width(op.x.dtype) == 0 && rows_aligned(op.x, op.weight, op.dy, op.dresidual, op.dx);
}

template <typename NormOp>
bool can_find_maxima(const NormOp& op) {
  return op.x.dtype == DType::bf16 && op.width == op.x.columns && is_packed(op) &&
         !is_wide(runs_of(op), pack_width(DType::bf16));
}

// Whether a run is a head, whose halves are the two packs of each thread.
template <typename NormOp>
bool can_rotate(const NormOp& op, const ops::Rope& rope) {
  const Runs runs = runs_of(op);
  const int64_t pack = pack_width(op.x.dtype);
  return !rope.adjacent && is_packed(op) && rows_aligned(rope.table) && rope.table.columns == runs.width &&
         rope.head_size == runs.width &&
         forward_geometry(runs, pack).block.x * kHeldPacks * pack == runs.width;
}

// Calls `action` with the Form as a constant. Only whole packs are rotated.
template <int N, typename Action>
void with_form(const Runs& runs, const ops::Rope& rope, const Tensor& maxima, const Action& action) {
  if constexpr (N == pack_width(DType::bf16)) {
    if (!maxima.empty()) return action(std::integral_constant<Form, Form::with_maxima>{});
  }
  if constexpr (N > 1) {
    if (!rope.x.empty()) return action(std::integral_constant<Form, Form::rotated>{});
  }
  if (is_wide(runs, N)) return action(std::integral_constant<Form, Form::wide>{});
  action(std::integral_constant<Form, Form::held>{});
}

// In both directions, `rope` and `maxima` may be empty.
void launch_norm(const ops::Norm& op, const ops::Rope& rope, const LaunchContext& context,
                 Tensor maxima = {}) {
  const Runs runs = runs_of(op);
  with_access(op.x.dtype, is_packed(op), [&]<typename T, int N>(Access<T, N>) {
    with_form<N>(runs, rope, maxima, [&]<Form kForm>(std::integral_constant<Form, kForm>) {
      launch("norm", norm_kernel<T, N, kForm>, forward_geometry(runs, N), context.stream, op.x, op.weight,
             op.bias, op.y, rope.positions, rope.table, maxima, runs);
    });
  });
}

void launch_norm(const ops::NormBackward& op, const ops::Rope& rope, const LaunchContext& context,
                 Tensor maxima = {}) {
  const Runs runs = runs_of(op);
  const bool packed = is_packed(op);
  const Geometry geometry = backward_geometry(runs, packed ? pack_width(op.x.dtype) : 1, context.gpu);
  ScratchSpace scratch(context.scratch);
  const Tensor by_group = scratch.take(DType::f32, groups_in(geometry), runs.width + op.dbias.elements());
  const Tensor dweights = by_group.slice_columns(0, runs.width);
  const Tensor dbiases = by_group.slice_columns(runs.width, op.dbias.elements());

  with_access(op.x.dtype, packed, [&]<typename T, int N>(Access<T, N>) {
    with_form<N>(runs, rope, maxima, [&]<Form kForm>(std::integral_constant<Form, kForm>) {
      launch("norm_backward", norm_backward_kernel<T, N, kForm>, geometry, context.stream, op.x, op.weight,
             op.dy, op.dresidual, op.dx, dweights, dbiases, rope.positions, rope.table, maxima, runs);
    });
  });
  const ConstTensor wanted = op.dweight.empty() ? dbiases : by_group;
  if (!wanted.empty()) sum_columns(wanted, op.dweight, op.dbias, op.accumulate, scratch, context.stream);
}

}  // namespace

void run(const ops::Norm& op, const LaunchContext& context) {
  launch_norm(op, {}, context);
}

void run(const ops::NormBackward& op, const LaunchContext& context) {
  launch_norm(op, {}, context);
}

bool launch_norm_with_rope(const Op& first, const Op& second, const LaunchContext& context) {
  const auto* forward = std::get_if<ops::Norm>(&first);
  const auto* backward = std::get_if<ops::NormBackward>(&second);
  const auto* rope = std::get_if<ops::Rope>(forward != nullptr ? &second : &first);
  if (rope == nullptr) return false;
  if (forward != nullptr && !rope->backward && same_matrix(rope->x, forward->y) &&
      can_rotate(*forward, *rope)) {
    launch_norm(*forward, *rope, context);
    return true;
  }
  // RoPE's own result is never stored, so dx must be what replaces it.
  if (backward != nullptr && rope->backward && same_matrix(rope->x, backward->dy) &&
      same_matrix(rope->x, backward->dx) && can_rotate(*backward, *rope)) {
    launch_norm(*backward, *rope, context);
    return true;
  }
  return false;
}

bool launch_norm_with_maxima(const Op& first, const Op& second, const LaunchContext& context) {
  const auto* rows = std::get_if<ops::RowMaxima>(&second);
  const auto fuse = [&](const auto& op, const Tensor& result) {
    if (rows == nullptr || !same_matrix(rows->x, result) || !can_find_maxima(op)) return false;
    launch_norm(op, {}, context, rows->maxima);
    return true;
  };
  if (const auto* forward = std::get_if<ops::Norm>(&first)) return fuse(*forward, forward->y);
  const auto* backward = std::get_if<ops::NormBackward>(&first);
  return backward != nullptr && fuse(*backward, backward->dx);
}

int64_t scratch_bytes(const ops::NormBackward& op, const Gpu& gpu) {
  if (op.x.empty()) return 0;
  const Runs runs = runs_of(op);
  const int64_t groups = std::max(groups_in(backward_geometry(runs, pack_width(op.x.dtype), gpu)),
                                  groups_in(backward_geometry(runs, 1, gpu)));
  const int64_t columns = runs.width + op.dbias.elements();
  return ScratchSpace::cost(groups * columns * size_of(DType::f32)) +
         sum_columns_scratch_bytes(groups, columns);
}

void preload_norm() {
  preload(norm_kernel<Bf16, 8, Form::with_maxima>);
  preload(norm_backward_kernel<Bf16, 8, Form::with_maxima>);
  for_each_access([]<typename T, int N>(Access<T, N>) {
    preload(norm_kernel<T, N, Form::held>);
    preload(norm_kernel<T, N, Form::wide>);
    preload(norm_backward_kernel<T, N, Form::held>);
    preload(norm_backward_kernel<T, N, Form::wide>);
    if constexpr (N > 1) {
      preload(norm_kernel<T, N, Form::rotated>);
      preload(norm_backward_kernel<T, N, Form::rotated>);
    }
  });
}

}  // namespace strata::cuda
