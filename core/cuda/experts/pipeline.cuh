#pragma once

// The loop of every grouped product on tensor cores. A block stays on its multiprocessor and takes tile after
// tile. It sums each in steps of depth 64, whose factors arrive in a ring of stages some steps ahead, and it
// starts the next tile's copies before it writes one.
//
// A *Tile* is the sums and the instructions that make them: WarpTile, or that of ../hopper/experts.cu.
// A *Work* is one of tile_work.cuh: it says where a tile's factors come from, and writes the result.

#include "core/cuda/experts/products.cuh"
#include "core/cuda/warp_products.cuh"

namespace strata::cuda::experts {

constexpr int kBox = kPanelColumns;  // factors lie in squares of this side
constexpr int kTileRows = 2 * kBox;
constexpr int kTileThreads = 256;

using Box = Panel<kBox>;

// A box's rows are rows or columns of the tile, unless the factor has its *depth in rows*.
template <int kColumns>
struct Stage {
  Box a[kTileRows / kBox];
  Box b[kColumns / kBox];
};

// The block's threads copy half a box at once, each a pack.
constexpr int kHalf = kTileThreads / kPanelPacks;

__device__ __forceinline__ int copied_row() {
  return static_cast<int>(threadIdx.x / kPanelPacks);
}

__device__ __forceinline__ int copied_column() {
  return static_cast<int>(threadIdx.x % kPanelPacks * kBf16Pack);
}

// `half` counts through all the boxes.
__device__ __forceinline__ void copy_to_half(Box* boxes, int half, const Bf16* from, bool present) {
  start_copy(boxes[half / 2].at(half % 2 * kHalf, copied_row(), copied_column() / kBf16Pack), from, present);
}

// Each warp sums its rows of one box of columns, with mma.
template <int Columns, int Stages>
class WarpTile {
 public:
  static constexpr int kColumns = Columns, kStages = Stages;
  static constexpr int kUnfinishedSteps = 0;  // that may still read their stages after `multiply`
  static constexpr int kWarpsAcross = kColumns / kBox;
  static constexpr int kWarpRows = kTileRows * kWarpsAcross / (kTileThreads / kWarpSize), kWarpColumns = kBox;

  // Where this warp's part lies in the tile.
  __device__ static int top() { return static_cast<int>(threadIdx.x / kWarpSize / kWarpsAcross * kWarpRows); }
  __device__ static int left() { return static_cast<int>(threadIdx.x / kWarpSize % kWarpsAcross * kBox); }

  __device__ static void publish_copies() {}

  // A warp is not `needed` if its part lies outside the result.
  template <bool kADepthInRows, bool kBDepthInRows>
  __device__ __forceinline__ void multiply(Stage<kColumns>& stage, bool needed) {
    if (!needed) return;
    const int lane = lane_index();
    Box &a = stage.a[top() / kBox], &b = stage.b[left() / kBox];
#pragma unroll
    for (int k = 0; k < kBox; k += 16) {
      uint32_t down[kWarpRows / 16][4];
#pragma unroll
      for (int i = 0; i < kWarpRows / 16; ++i) {
        const int row = top() % kBox + 16 * i;
        load_matrices<kADepthInRows>(down[i], kADepthInRows
                                                  ? a.at(k + lane / 16 * 8, lane % 8, row / 8 + lane / 8 % 2)
                                                  : a.at(row, lane % 16, k / 8 + lane / 16));
      }
#pragma unroll
      for (int j = 0; j < kBox / 16; ++j) {
        uint32_t across[4];
        load_matrices<kBDepthInRows>(
            across, kBDepthInRows ? b.at(k, lane % 16, 2 * j + lane / 16)
                                  : b.at(16 * j + lane / 16 * 8, lane % 8, k / 8 + lane / 8 % 2));
#pragma unroll
        for (int i = 0; i < kWarpRows / 16; ++i) {
          multiply_add(&own(2 * i, 4 * j), &own(2 * i + 1, 4 * j), down[i], across[0], across[1]);
          multiply_add(&own(2 * i, 4 * j + 2), &own(2 * i + 1, 4 * j + 2), down[i], across[2], across[3]);
        }
      }
    }
  }

  __device__ void finish() {}

  // As Fragment::own.
  __device__ __forceinline__ float& own(int i, int j) {
    return sums_.own[i][j];
  }

 private:
  Fragment<kWarpRows, kWarpColumns> sums_;
};

template <typename Tile>
struct Ring {
  Stage<Tile::kColumns> stages[Tile::kStages];
  int next_tile[2];  // used in turns, since a tile without steps has only one barrier
};

// A block's first tile has its own number. Later ones come from a counter that starts at 0, since their
// depths differ, and since NCCL may hold some multiprocessors.
template <typename Tile, typename Work>
__global__ void __launch_bounds__(kTileThreads, 1) tiles_kernel(Work work, View<unsigned> counter) {
  constexpr int ahead = Tile::kStages - 1 - Tile::kUnfinishedSteps;
  auto& ring = *static_cast<Ring<Tile>*>(dynamic_shared_memory());
  if (!work.op.find_work()) return;

  Place place;
  unsigned drawn = 0;  // a tile early, so that nothing waits for it
  typename Work::Loader loader;
  const auto start_step = [&](int step) {
    const int depth = place.depth_begin + step * kBox;
    if (depth < place.depth_end) loader.start(work, place, depth, ring.stages[step % Tile::kStages]);
    group_copies();
  };
  const auto start_tile = [&](int number) {
    place = work.op.template find<kTileRows, Tile::kColumns>(number);
    if (!place.exists()) return;
    if (threadIdx.x == 0) drawn = atomicInc(counter.data, ~0U);
    loader.begin(work, place);
#pragma unroll 1
    for (int step = 0; step < ahead; ++step) start_step(step);
  };

  start_tile(static_cast<int>(blockIdx.x));
  for (int turn = 0; place.exists(); turn ^= 1) {
    const bool needed =
        place.row + Tile::top() < place.row_end && place.column + Tile::left() < work.op.columns;
    Tile tile;
#pragma unroll 1
    for (int step = 0; step < tiles_in(place.depth_end - place.depth_begin, kBox); ++step) {
      finish_copy_groups<ahead - 1>();
      Tile::publish_copies();
      __syncthreads();
      start_step(step + ahead);
      tile.template multiply<Work::kADepthInRows, Work::kBDepthInRows>(ring.stages[step % Tile::kStages],
                                                                       needed);
    }
    tile.finish();
    if (threadIdx.x == 0) ring.next_tile[turn] = static_cast<int>(gridDim.x + drawn);
    __syncthreads();
    const Place done = place;
    start_tile(ring.next_tile[turn]);
    if (needed) work.write(tile, done);
  }
}

}  // namespace strata::cuda::experts
