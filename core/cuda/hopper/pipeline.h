#pragma once

// Who waits for whom in one block of the gated product. It knows nothing of the data, so that a test can run
// it on the host with a model of the Barrier in instructions.cuh.
//
// Clusters draw tiles from a counter. If each had a fixed share, one that had to wait for multiprocessors
// that NCCL holds would start its share only when the others had finished theirs. A tile's result does not
// depend on the cluster that draws it.

#include <cuda_runtime_api.h>

namespace strata::cuda::hopper {

constexpr int kStages = 3;
constexpr int kClusterBlocks = 2;

// The first block announces each draw to both in a ring, and waits for no reader. It need not: when it
// announces its n-th tile, it has fetched a step of each one before. So both blocks have multiplied a step of
// tile n - 1 - kStages, have stored the tile before that, and have finished the one before that.
constexpr int kAnnouncedTiles = kStages + 3;

// A place in a ring of barriers.
template <int kSize>
struct Turn {
  int index = 0;
  unsigned parity = 0;

  __device__ void advance() {
    if (++index < kSize) return;
    index = 0;
    parity ^= 1;
  }
};

// Lies in shared memory. There are `tiles` for the whole grid, of at least one step each.
template <typename Barrier, int kRing = kAnnouncedTiles>
class Pipeline {
 public:
  __device__ void initialize(int multiplying_warps, int multiplying_threads, int finishing_threads) {
    for (Barrier& barrier : announced_) barrier.initialize(1);
    for (Barrier& barrier : stage_full_) barrier.initialize(1);
    for (Barrier& barrier : stage_free_) barrier.initialize(kClusterBlocks * multiplying_warps);
    tile_full_.initialize(multiplying_threads);
    tile_free_.initialize(finishing_threads);
  }

  // One thread of each block. draw() counts from 0, over the whole grid. fetcher_of(tile)(step, stage, full)
  // starts the copies of a step, and arrives at `full` with the bytes that both blocks send there.
  template <typename Draw, typename FetcherOf>
  __device__ __forceinline__ void fetch(int tiles, int steps, int block, const Draw& draw,
                                        const FetcherOf& fetcher_of) {
    Turn<kStages> stage;
    Turn<kRing> announcement;
    int drawn = block == 0 ? draw() : 0;
    const auto announce = [&] {
      for (int to = kClusterBlocks; block == 0 && to-- > 0;)
        announced_[announcement.index].send_to(to, tile_numbers_[announcement.index], drawn);
      announcement.advance();
    };
    announce();
    for_tiles(tiles, [&](int tile) {
      const auto fetch_step = fetcher_of(tile);
      for (int step = 0; step < steps; ++step, stage.advance()) {
        // The wait hides the draw's latency. An earlier draw could take the tile from an idle cluster.
        if (block == 0 && step == steps - 1) drawn = draw();
        stage_free_[stage.index].wait(stage.parity ^ 1);
        fetch_step(step, stage.index, stage_full_[stage.index]);
      }
      announce();
    });
    // The block must outlive the other one's last arrivals at its barriers.
    for (int i = 0; i < kStages; ++i, stage.advance()) stage_free_[stage.index].wait(stage.parity ^ 1);
  }

  // Each multiplying thread. multiply_step(step, stage) returns once its whole warp has read the stage, and
  // store() writes the thread's sums to the block's tile.
  template <typename MultiplyStep, typename Store>
  __device__ __forceinline__ void multiply(int tiles, int steps, int lane, const MultiplyStep& multiply_step,
                                           const Store& store) {
    Turn<kStages> stage;
    unsigned parity = 0;
    for_tiles(tiles, [&](int /*tile*/) {
      for (int step = 0; step < steps; ++step, stage.advance()) {
        stage_full_[stage.index].wait(stage.parity);
        multiply_step(step, stage.index);
        if (lane < kClusterBlocks) stage_free_[stage.index].arrive_in(lane);
      }
      parity ^= 1;
      tile_free_.wait(parity);
      store();
      tile_full_.arrive();
    });
  }

  // Each finishing thread. finish_tile(tile, wait) calls wait() before it reads the block's tile.
  template <typename FinishTile>
  __device__ __forceinline__ void finish(int tiles, const FinishTile& finish_tile) {
    unsigned parity = 0;
    for_tiles(tiles, [&](int tile) {
      finish_tile(tile, [&] { tile_full_.wait(parity); });
      tile_free_.arrive();
      parity ^= 1;
    });
  }

 private:
  // Until a draw lies past the last tile.
  template <typename Visit>
  __device__ __forceinline__ void for_tiles(int tiles, const Visit& visit) {
    for (Turn<kRing> turn;; turn.advance()) {
      announced_[turn.index].wait(turn.parity);
      const int tile = tile_numbers_[turn.index];
      if (tile >= tiles) return;
      visit(tile);
    }
  }

  Barrier announced_[kRing], stage_full_[kStages], stage_free_[kStages], tile_full_, tile_free_;
  int tile_numbers_[kRing];
};

}  // namespace strata::cuda::hopper
