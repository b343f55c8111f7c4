#pragma once

// What pipeline.cuh does for each of the three grouped products: the copies of a step, which gather rows, and
// the writing of a tile, which may include the activation.

#include <tuple>

#include "core/cuda/experts/activation.cuh"
#include "core/cuda/experts/pipeline.cuh"
#include "core/cuda/reduce.cuh"

namespace strata::cuda::experts {

using RowPack = Pack<Bf16, kBf16Pack>;

// The four lanes that share a row each have a pair of every eight columns. This swaps them so that each has
// eight neighbours of a *chunk* of 32 columns, or back again.
constexpr int kChunk = 32;

__device__ __forceinline__ RowPack swap_pairs(RowPack pack) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = (lane_index() & distance) != 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if ((i & distance) != 0) continue;
      const uint32_t low = pack.words[i], high = pack.words[i | distance];
      const uint32_t other = __shfl_xor_sync(kAllLanes, upper ? low : high, distance);
      pack.words[i] = upper ? other : low;
      pack.words[i | distance] = upper ? high : other;
    }
  }
  return pack;
}

// Where the chunks of a tile lie in y. With an activation they are of the gate and of up in turn, so that a
// lane holds both.
struct Chunks {
  int first;  // Place::column
  int columns;
  bool gated;

  __device__ int start(int chunk) const {
    return gated ? first / 2 + chunk / 2 * kChunk + chunk % 2 * (columns / 2) : first + chunk * kChunk;
  }
  __device__ int end(int chunk) const { return gated && chunk % 2 == 0 ? columns / 2 : columns; }
};

// A lane's packs of a tile of y, row after row.
template <typename Tile>
class OwnPacks {
 public:
  static constexpr int kInRow = Tile::kWarpColumns / kChunk, kCount = Tile::kWarpRows / 8 * kInRow;
  static constexpr int kInFlight = 4;  // loads

  // Finishes the product and rounds it.
  __device__ __forceinline__ OwnPacks(Tile& tile, const GroupedProduct<Bf16>& op, const Place& place,
                                      bool gated)
      : chunks_{place.column, op.columns, gated},
        top_(place.row + Tile::top() + lane_index() / 4),
        row_end_(place.row_end) {
#pragma unroll
    for (int i = 0; i < kCount * kBf16Pack; ++i) sum(tile, i / kBf16Pack, i % kBf16Pack) *= op.scale;
    if (op.bias.data != nullptr) add(tile, op.bias.data + place.expert * op.columns, 0);
    if (op.accumulate) add(tile, op.y.data, op.y.stride);
#pragma unroll
    for (int pack = 0; pack < kCount; ++pack) {
      Floats<kBf16Pack> sums;
#pragma unroll
      for (int i = 0; i < kBf16Pack; ++i) sums[i] = sum(tile, pack, i);
      packs_[pack] = swap_pairs(pack_as<Bf16>(sums));
    }
  }

  __device__ const RowPack& operator[](int pack) const {
    return packs_[pack];
  }
  __device__ int row(int pack) const {
    return top_ + pack / kInRow * 8;
  }
  __device__ int column(int pack) const {
    return chunks_.start(chunk(pack)) + lane_index() % 4 * kBf16Pack;
  }
  __device__ bool has_row(int pack) const {
    return row(pack) < row_end_;
  }
  __device__ bool has(int pack) const {
    return has_row(pack) && column(pack) < chunks_.end(chunk(pack));
  }

  __device__ __forceinline__ void write(const View<Bf16>& y) const {
#pragma unroll
    for (int pack = 0; pack < kCount; ++pack) {
      if (has(pack)) store_pack(y.row(row(pack)) + column(pack), packs_[pack]);
    }
  }

 private:
  __device__ static int chunk(int pack) {
    return Tile::left() / kChunk + pack % kInRow;
  }

  __device__ __forceinline__ static float& sum(Tile& tile, int pack, int i) {
    return tile.own(pack / kInRow, pack % kInRow * kBf16Pack + i);
  }

  __device__ __forceinline__ void add(Tile& tile, const Bf16* matrix, int64_t stride) const {
#pragma unroll
    for (int first = 0; first < kCount; first += kInFlight) {
      RowPack addends[kInFlight] = {};
#pragma unroll
      for (int at = 0; at < kInFlight; ++at) {
        if (has(first + at))
          addends[at] = load_pack<kBf16Pack>(matrix + row(first + at) * stride + column(first + at));
      }
#pragma unroll
      for (int at = 0; at < kInFlight; ++at) {
        const Floats<kBf16Pack> values = unpack(swap_pairs(addends[at]));
#pragma unroll
        for (int i = 0; i < kBf16Pack; ++i) sum(tile, first + at, i) += values[i];
      }
    }
  }

  Chunks chunks_;
  int top_, row_end_;
  RowPack packs_[kCount];
};

// Copies a tile's rows of x, and the weights of its columns.
template <bool kBackward>
class ProductLoader {
 public:
  template <typename Work>
  __device__ __forceinline__ void begin(const Work& work, const Place& place) {
#pragma unroll
    for (int half = 0; half < kTileRows / kHalf; ++half) {
      const int row = place.row + half * kHalf + copied_row();
      rows_of_x_[half] = row < place.row_end ? work.op.row_of_x(row) : -1;
    }
  }

  template <typename Work, int kColumns>
  __device__ __forceinline__ void start(const Work& work, const Place& place, int depth,
                                        Stage<kColumns>& stage) const {
    static_assert(kHalf == kChunk);
    const GroupedProduct<Bf16>& op = work.op;
    const Bf16* weight = op.weight_of(place.expert);
    const int k = depth + copied_column();
#pragma unroll
    for (int half = 0; half < kTileRows / kHalf; ++half)
      copy_to_half(stage.a, half, op.x.row(max(rows_of_x_[half], 0)) + k,
                   rows_of_x_[half] >= 0 && k < op.depth);
#pragma unroll
    for (int half = 0; half < kColumns / kHalf; ++half) {
      if constexpr (kBackward) {
        const int row = depth + half % 2 * kHalf + copied_row(),
                  column = place.column + half / 2 * kBox + copied_column();
        copy_to_half(stage.b, half, weight + int64_t{row} * op.columns + column,
                     row < op.depth && column < op.columns);
      } else {
        const Chunks chunks{place.column, op.columns, work.activates()};
        const int row = chunks.start(half) + copied_row();
        copy_to_half(stage.b, half, weight + int64_t{row} * op.depth + k,
                     row < chunks.end(half) && k < op.depth);
      }
    }
  }

 private:
  int rows_of_x_[kTileRows / kHalf] = {};  // -1: past the expert's last row
};

// GroupedLinear, and ExpertActivation if `activated` is given.
struct ForwardWork {
  static constexpr bool kADepthInRows = false, kBDepthInRows = false;
  using Loader = ProductLoader<false>;

  GroupedProduct<Bf16> op;
  Curve curve;
  View<Bf16> activated;

  auto views() { return std::tie(op, activated); }

  __device__ bool activates() const { return activated.data != nullptr; }

  template <typename Tile>
  __device__ __forceinline__ void write(Tile& tile, const Place& place) const {
    const OwnPacks<Tile> packs(tile, op, place, activates());
    packs.write(op.y);
    if (!activates()) return;
#pragma unroll
    for (int gate = 0; gate < packs.kCount; gate += 2) {
      if (packs.has(gate))
        store(activated.row(packs.row(gate)) + packs.column(gate),
              curve.values(unpack(packs[gate]), unpack(packs[gate + 1])));
    }
  }
};

// GroupedLinear backward. With `dots` it goes on to ExpertActivationBackward, and leaves y unwritten. Each
// warp then gives each of its rows one element of `dots`: its columns' sum of dy * f(x).
struct BackwardWork {
  static constexpr bool kADepthInRows = false, kBDepthInRows = true;
  using Loader = ProductLoader<true>;

  GroupedProduct<Bf16> op;
  ActivationGradient<Bf16> gradient;
  View<float> dots;  // [window.count, columns / Tile::kWarpColumns, rounded up]

  auto views() { return std::tie(op, gradient, dots); }

  template <typename Tile>
  __device__ __forceinline__ void write(Tile& tile, const Place& place) const {
    using Packs = OwnPacks<Tile>;
    const Packs dy(tile, op, place, false);
    if (dots.data == nullptr) return dy.write(op.y);

    // The compiler moves no load ahead of a store, so they are started some packs early.
    ActivationGradient<Bf16>::Inputs<kBf16Pack> inputs[Packs::kInFlight] = {};
    const auto fetch = [&](int pack) {
      if (pack < Packs::kCount && dy.has(pack))
        inputs[pack % Packs::kInFlight] = gradient.fetch<kBf16Pack>(dy.row(pack), dy.column(pack));
    };
#pragma unroll
    for (int pack = 0; pack < Packs::kInFlight; ++pack) fetch(pack);
    float weights[Packs::kCount / Packs::kInRow];
#pragma unroll
    for (int pack = 0; pack < Packs::kCount; pack += Packs::kInRow)
      weights[pack / Packs::kInRow] = dy.has_row(pack) ? op.rows.of_route(gradient.weights, dy.row(pack)) : 0;

    float dot = 0;
#pragma unroll
    for (int pack = 0; pack < Packs::kCount; ++pack) {
      if (dy.has(pack)) {
        dot += gradient.apply(dy.row(pack), dy.column(pack), inputs[pack % Packs::kInFlight],
                              unpack(dy[pack]), weights[pack / Packs::kInRow]);
      }
      fetch(pack + Packs::kInFlight);
      if ((pack + 1) % Packs::kInRow != 0) continue;
      dot = warp_reduce(dot, Add(), 4);
      if (dy.has_row(pack) && lane_index() % 4 == 0)
        dots.row(dy.row(pack))[(place.column + Tile::left()) / Tile::kWarpColumns] = dot;
      dot = 0;
    }
  }
};

// GroupedLinearBackwardWeights. A step is 64 of the expert's rows.
struct WeightsWork {
  static constexpr bool kADepthInRows = true, kBDepthInRows = true;

  GroupedGradient<Bf16> op;

  auto views() { return std::tie(op); }

  class Loader {
   public:
    __device__ __forceinline__ void begin(const WeightsWork& work, const Place& place) {
      look_up_routes(work.op, place, place.depth_begin);
    }

    template <int kColumns>
    __device__ __forceinline__ void start(const WeightsWork& work, const Place& place, int depth,
                                          Stage<kColumns>& stage) {
      const GroupedGradient<Bf16>& op = work.op;
      const int output = place.row + copied_column(), column = place.column + copied_column();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = depth + half * kHalf + copied_row(), token = routes_[half] / op.rows.chosen;
        const Bf16 *dy = op.dy.row(op.gathers_dy ? token : row) + output,
                   *x = op.x.row(op.gathers_x ? token : row) + column;
#pragma unroll
        for (int at = 0; at < kTileRows; at += kBox)
          copy_to_half(stage.a, at / kHalf + half, dy + at,
                       row < place.depth_end && output + at < op.outputs);
#pragma unroll
        for (int at = 0; at < kColumns; at += kBox)
          copy_to_half(stage.b, at / kHalf + half, x + at, row < place.depth_end && column + at < op.columns);
      }
      look_up_routes(op, place, depth + kBox);
    }

   private:
    // A step before the copies that need them.
    __device__ __forceinline__ void look_up_routes(const GroupedGradient<Bf16>& op, const Place& place,
                                                   int depth) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = depth + half * kHalf + copied_row();
        if ((op.gathers_dy || op.gathers_x) && row < place.depth_end) routes_[half] = op.rows.route(row);
      }
    }

    int routes_[2] = {};
  };

  // Four lanes fill a whole sector of 32 bytes.
  template <typename Tile>
  __device__ __forceinline__ void write(Tile& tile, const Place& place) const {
    constexpr int in_row = Tile::kWarpColumns / 8, pairs = Tile::kWarpRows / 8 * in_row, in_flight = 16;
    if (op.leaves_alone(place)) return;
    const int top = place.row + Tile::top() + lane_index() / 4,
              left = place.column + Tile::left() + lane_index() % 4 * 2;
    const auto has = [&](int pair) {
      return top + pair / in_row * 8 < op.outputs && left + pair % in_row * 8 < op.columns;
    };
    const auto address = [&](int pair) {
      return op.result_row(place.expert, top + pair / in_row * 8) + left + pair % in_row * 8;
    };
#pragma unroll
    for (int first = 0; first < pairs; first += in_flight) {
      Floats<2> sums[in_flight] = {};
#pragma unroll
      for (int at = 0; at < in_flight; ++at) {
        if (op.accumulate && has(first + at)) sums[at] = load<2>(address(first + at));
      }
#pragma unroll
      for (int at = 0; at < in_flight; ++at) {
        const int i = (first + at) / in_row, j = (first + at) % in_row * 2;
        sums[at] += Floats<2>{{tile.own(i, j), tile.own(i, j + 1)}};
        if (has(first + at)) store(address(first + at), sums[at]);
      }
    }
  }
};

// The three kernels of one Tile, with what it takes to launch them.
struct TileKernels {
  void (*forward)(ForwardWork, View<unsigned>);
  void (*backward)(BackwardWork, View<unsigned>);
  void (*weights)(WeightsWork, View<unsigned>);
  int columns, warp_columns;
  size_t shared_bytes;

  template <typename Tile>
  static TileKernels of() {
    return {tiles_kernel<Tile, ForwardWork>,
            tiles_kernel<Tile, BackwardWork>,
            tiles_kernel<Tile, WeightsWork>,
            Tile::kColumns,
            Tile::kWarpColumns,
            sizeof(Ring<Tile>)};
  }
};

#ifdef STRATA_WITH_HOPPER
TileKernels hopper_kernels();
#endif

}  // namespace strata::cuda::experts
