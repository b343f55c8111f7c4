// Chooses and launches the grouped products on tensor cores.

#include <variant>

#include "core/cuda/experts/experts.h"
#include "core/cuda/experts/tile_work.cuh"
#include "core/cuda/kernels/kernels.h"
#include "core/cuda/launch.cuh"

namespace strata::cuda {
namespace {

using namespace experts;

// Both fill a GeForce's shared memory. The narrow one is for LoRA, whose products are bound by memory.
using WideTile = WarpTile<4 * kBox, 2>;
using NarrowTile = WarpTile<kBox, 4>;

TileKernels wide_kernels([[maybe_unused]] const Gpu& gpu) {
#ifdef STRATA_WITH_HOPPER
  if (gpu.uses_wgmma) return hopper_kernels();
#endif
  return TileKernels::of<WideTile>();
}

TileKernels kernels_for(int64_t shorter_side, const Gpu& gpu) {
  return shorter_side <= NarrowTile::kColumns ? TileKernels::of<NarrowTile>() : wide_kernels(gpu);
}

Tensor take_counter(ScratchSpace& scratch) {
  return scratch.take(DType::i32, 1, 1);
}

Tensor take_dots(const ops::ExpertActivationBackward& op, const Gpu& gpu, ScratchSpace& scratch) {
  return scratch.take(DType::f32, op.dy.rows,
                      divide_up(op.dy.columns, kernels_for(op.dy.columns, gpu).warp_columns));
}

template <typename Work>
void launch_tiles(const char* name, const TileKernels& kernels, void (*kernel)(Work, View<unsigned>),
                  const Work& work, ScratchSpace scratch, const LaunchContext& context) {
  const Tensor counter = take_counter(scratch);
  run(ops::Zero{counter}, context);
  const dim3 grid = grid_for(work.op.most_tiles(kTileRows, kernels.columns), context.gpu.multiprocessors);
  launch(name, kernel, {grid, dim3(kTileThreads), kernels.shared_bytes}, context.stream, work, counter);
}

bool suits(const ops::GroupedLinear& op, const Gpu& gpu) {
  return gpu.fuses_products && op.y.dtype == DType::bf16 && in_whole_packs(op.x, op.weight, op.bias, op.y);
}

// In both directions, `activation` may be empty.
void launch_product(const ops::GroupedLinear& op, const ops::ExpertActivation& activation,
                    const LaunchContext& context) {
  const TileKernels kernels = kernels_for(op.y.columns, context.gpu);
  launch_tiles("grouped_linear", kernels, kernels.forward,
               ForwardWork{GroupedProduct<Bf16>(op), Curve(activation.curve), view_of<Bf16>(activation.y)},
               ScratchSpace(context.scratch), context);
}

void launch_product(const ops::GroupedLinear& op, const ops::ExpertActivationBackward& activation,
                    const LaunchContext& context) {
  const TileKernels kernels = kernels_for(op.y.columns, context.gpu);
  ScratchSpace scratch(context.scratch);
  const Tensor dots = take_dots(activation, context.gpu, scratch);
  launch_tiles(
      "grouped_linear_backward", kernels, kernels.backward,
      BackwardWork{GroupedProduct<Bf16>(op), ActivationGradient<Bf16>(activation), view_of<float>(dots)},
      scratch, context);
  if (!activation.d_weights.empty()) finish_route_gradients(activation, dots, context);
}

bool is_result_of(const ops::GroupedLinear& product, const ops::ExpertRows& rows, const ConstTensor& x) {
  return rows.offsets.data == product.rows.offsets.data && rows.experts() == product.rows.experts() &&
         rows.window == product.rows.window && x.data == product.y.data && x.columns == product.y.columns &&
         x.stride == product.y.stride;
}

}  // namespace

bool launch_on_tensor_cores(const ops::GroupedLinear& op, const LaunchContext& context) {
  if (!suits(op, context.gpu)) return false;
  if (op.backward) {
    launch_product(op, ops::ExpertActivationBackward{}, context);
  } else {
    launch_product(op, ops::ExpertActivation{}, context);
  }
  return true;
}

bool launch_on_tensor_cores(const ops::GroupedLinearBackwardWeights& op, const LaunchContext& context) {
  if (!context.gpu.fuses_products || op.dy.dtype != DType::bf16 || !in_whole_packs(op.dy, op.x, op.dweight))
    return false;
  const TileKernels kernels = kernels_for(std::min(op.dy.columns, op.x.columns), context.gpu);
  launch_tiles("grouped_weights", kernels, kernels.weights, WeightsWork{GroupedGradient<Bf16>(op)},
               ScratchSpace(context.scratch), context);
  return true;
}

bool launch_expert_pair(const Op& first, const Op& second, const LaunchContext& context) {
  const auto* product = std::get_if<ops::GroupedLinear>(&first);
  if (product == nullptr || !suits(*product, context.gpu)) return false;
  if (const auto* forward = std::get_if<ops::ExpertActivation>(&second);
      forward != nullptr && !product->backward && is_result_of(*product, forward->rows, forward->x) &&
      in_whole_packs(forward->y)) {
    launch_product(*product, *forward, context);
    return true;
  }
  if (const auto* backward = std::get_if<ops::ExpertActivationBackward>(&second);
      backward != nullptr && product->backward && is_result_of(*product, backward->rows, backward->dy) &&
      in_whole_packs(backward->x, backward->dx, backward->weighted, backward->bias, backward->d_tokens)) {
    launch_product(*product, *backward, context);
    return true;
  }
  return false;
}

int64_t scratch_bytes(const ops::GroupedLinear& op, const Gpu& gpu) {
  // A pair gets the larger of its ops' scratch, but an expanded weight lies beside the activation's.
  if (op.backward && !op.quantized.empty())
    return scratch_bytes(ops::ExpertActivationBackward{.dy = op.y}, gpu);
  return ScratchSpace::cost(sizeof(unsigned));
}

int64_t scratch_bytes(const ops::GroupedLinearBackwardWeights& /*op*/, const Gpu& /*gpu*/) {
  return ScratchSpace::cost(sizeof(unsigned));
}

// It needs this only in a pair.
int64_t scratch_bytes(const ops::ExpertActivationBackward& op, const Gpu& gpu) {
  ScratchSpace scratch;
  take_dots(op, gpu, scratch);
  take_counter(scratch);
  return scratch.used_bytes();
}

void preload_tensor_products(const Gpu& gpu) {
  for (const TileKernels& kernels : {TileKernels::of<NarrowTile>(), wide_kernels(gpu)}) {
    preload(kernels.forward, kernels.shared_bytes);
    preload(kernels.backward, kernels.shared_bytes);
    preload(kernels.weights, kernels.shared_bytes);
  }
}

}  // namespace strata::cuda
