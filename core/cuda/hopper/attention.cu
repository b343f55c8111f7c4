// The fused attention's kernels on Hopper's own products, which nearly double their speed.

#ifdef __CUDACC__  // no other compiler, and no linter, can read this

#include "core/cuda/attention/fused_kernels.cuh"
#include "core/cuda/hopper/warpgroup_products.cuh"

namespace strata::cuda::fused {

// A block is one warpgroup for each slice. It waits for each load and each product, and the other blocks of
// its multiprocessor fill those gaps: on an H100, better than a larger block that loads ahead.
template <int KeySize, int ValueSize, int Step, int ResidentBlocks, int Slices = 1>
struct HopperTiling : Tiling<KeySize, ValueSize, 64, 16, Step, Slices> {
  static constexpr int kResidentBlocks = ResidentBlocks;
  using Products = hopper::WarpgroupProducts;
};

std::span<const Kernels> hopper_kernels() {
  // clang-format off
  static const Kernels kernels[] = {
      //         forward                        backward_queries               backward_keys
      kernels_of<HopperTiling< 64,  64, 64, 5>, HopperTiling< 64,  64, 64, 4>, HopperTiling< 64,  64, 64, 3>>(),
      kernels_of<HopperTiling<128, 128, 64, 3>, HopperTiling<128, 128, 64, 3>, HopperTiling<128, 128, 64, 2>>(),
      kernels_of<HopperTiling<192, 128, 64, 3>, HopperTiling<192, 128, 64, 2>, HopperTiling<192, 128, 32, 2>>(),
      kernels_of<HopperTiling<256, 256, 64, 2>, HopperTiling<256, 256, 32, 2>, HopperTiling<256, 256, 64, 1, 2>>()};
  // clang-format on
  return kernels;
}

}  // namespace strata::cuda::fused

#endif
