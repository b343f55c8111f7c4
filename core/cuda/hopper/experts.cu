// The experts' grouped products on wgmma. All but these instructions is experts/pipeline.cuh.

#ifdef __CUDACC__  // no other compiler, and no linter, can read this

#include "core/cuda/experts/tile_work.cuh"
#include "core/cuda/hopper/warpgroup_products.cuh"

namespace strata::cuda::experts {
namespace {

// Has the members of WarpTile. Each of two warpgroups sums half of the rows. One step stays in flight, so the
// tensor cores work while the threads meet and start the next copies.
class WarpgroupTile {
 public:
  static constexpr int kColumns = 4 * kBox, kStages = 4, kUnfinishedSteps = 1;
  static constexpr int kWarpRows = 16, kWarpColumns = kColumns;

  __device__ static int top() { return static_cast<int>(threadIdx.x / kWarpSize * kWarpRows); }
  __device__ static int left() { return 0; }

  __device__ static void publish_copies() { hopper::WarpgroupProducts::publish_tiles(); }

  template <bool kADepthInRows, bool kBDepthInRows>
  __device__ __forceinline__ void multiply(Stage<kColumns>& stage, bool /*needed*/) {
    // An operand's description counts its address in packs.
    const uint64_t a = hopper::describe_operand(&stage.a[top() / kBox]),
                   b = hopper::describe_operand(stage.b);
    const auto packs_to = [](int k, bool depth_in_rows) {
      return depth_in_rows ? k * kPanelPacks : k / kBf16Pack;
    };
    sums_.begin();
#pragma unroll
    for (int k = 0; k < kBox; k += 16)
      sums_.multiply<kBDepthInRows, kADepthInRows>(a + packs_to(k, kADepthInRows),
                                                   b + packs_to(k, kBDepthInRows), true);
    hopper::Sums::finish_earlier();
  }

  __device__ __forceinline__ void finish() {
    sums_.finish_rest();
  }

  __device__ __forceinline__ float& own(int i, int j) {
    return sums_.values[j / 2 * 4 + 2 * i + j % 2];
  }

 private:
  hopper::Sums sums_{};
};

}  // namespace

TileKernels hopper_kernels() {
  return TileKernels::of<WarpgroupTile>();
}

}  // namespace strata::cuda::experts

#endif
