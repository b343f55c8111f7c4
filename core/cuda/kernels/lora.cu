// LoRA's products at low ranks, where they cost launches and passes over the wide matrix, and little
// arithmetic. A block takes 32 tokens and walks along their wide rows a step at a time, fetching the next
// step while it multiplies one. It finishes those tokens' narrow rows alone, so it can go on to expand them.

#include <algorithm>
#include <variant>

#include "core/cuda/kernels/kernels.h"
#include "core/cuda/launch.cuh"
#include "core/cuda/warp_products.cuh"

namespace strata::cuda {
namespace {

constexpr int kRows = 32;
constexpr int kStep = 256;       // wide columns
constexpr int kMostNarrow = 48;  // columns of one matrix: the three A of q, k and v at rank 16
constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kPack = kBf16Pack;
constexpr int kSide = 16;

using WarpSums = Fragment<kSide, kSide>;

// The padding spreads a column over the banks.
constexpr int kWideStride = kStep + kPack, kNarrowStride = kMostNarrow + kPack;

struct alignas(kPackBytes) Tiles {
  Bf16 wide[kRows * kWideStride];
  Bf16 narrow[kRows * kNarrowStride];
  Bf16 weight[std::max(kMostNarrow * kWideStride, kStep* kNarrowStride)];
};

constexpr int kMostMatrices = 3;  // q, k and v; an op with more is left to cuBLAS

// The first columns of each of an op's matrices.
struct Places {
  int wide[kMostMatrices];
  int narrow[kMostMatrices];
};

// What a block works on of a matrix. Counting in 32 bits saves the registers that a second block needs.
template <typename T>
struct Part {
  T* data;
  int rows, columns, stride;

  __device__ T* row(int index) const { return data + index * stride; }
};

// The block's rows, which start at `top`, in some columns.
template <typename T>
__device__ Part<T> block_part(const View<T>& all, int64_t top, int first_column, int columns) {
  return {all.row(top) + first_column, static_cast<int>(min(all.rows - top, int64_t{kRows})), columns,
          static_cast<int>(all.stride)};
}

// A tile on its way between device and shared memory. It is [kLines, kStep] if kStepInColumns, and else
// [kStep, kLines]. Either way, a thread's pack i lies in the lines from 8 i to 8 i + 7.
template <int kLines, bool kStepInColumns>
struct Transfer {
  static_assert(kThreads == kStep && kThreads == kPack * (kStep / kPack));
  static constexpr int kPacks = kLines / kPack, kStride = kStepInColumns ? kWideStride : kNarrowStride;

  Pack<Bf16, kPack> packs[kPacks];

  __device__ static int row_of(int i) {
    return static_cast<int>(kStepInColumns ? i * kPack + threadIdx.x / (kStep / kPack) : threadIdx.x);
  }
  __device__ static int column_of(int i) {
    return static_cast<int>(kStepInColumns ? threadIdx.x % (kStep / kPack) : i) * kPack;
  }

  // The tile of `from` that starts `first` along the steps. What lies outside `from` arrives as zeros.
  template <typename T>
  __device__ __forceinline__ void fetch(const Part<T>& from, int first) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const int row = row_of(i) + (kStepInColumns ? 0 : first);
      const int column = column_of(i) + (kStepInColumns ? first : 0);
      packs[i] = row < from.rows && column < from.columns ? load_pack<kPack>(from.row(row) + column)
                                                          : Pack<Bf16, kPack>{};
    }
  }

  // The squares that hold the first `lines`.
  __device__ __forceinline__ void put(Bf16* tile, int lines = kLines) const {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (i * kPack / kSide * kSide < lines)
        *reinterpret_cast<Pack<Bf16, kPack>*>(tile + row_of(i) * kStride + column_of(i)) = packs[i];
    }
  }

  __device__ static Square square(const Bf16* tile, int line, int along) {
    return {tile + (kStepInColumns ? line * kStride + along : along * kStride + line), kStride};
  }
};

using WideTransfer = Transfer<kRows, true>;

// narrow = scale * x weight. Each warp sums one square of it.
template <bool kBackward>
__device__ __forceinline__ void shrink(Tiles& tiles, const Part<const Bf16>& x,
                                       const Part<const Bf16>& weight, float scale,
                                       const Part<Bf16>& narrow) {
  static_assert(kRows / kSide * (kMostNarrow / kSide) <= kWarps);
  using WeightTransfer = Transfer<kMostNarrow, !kBackward>;
  const int warp = static_cast<int>(threadIdx.x) / kWarpSize;
  const int top = warp % (kRows / kSide) * kSide, left = warp / (kRows / kSide) * kSide;
  const int width = x.columns, rank = narrow.columns;
  WideTransfer next_x;
  WeightTransfer next_weight;
  next_x.fetch(x, 0);
  next_weight.fetch(weight, 0);
  WarpSums sums;
  for (int first = 0; first < width; first += kStep) {
    next_x.put(tiles.wide);
    next_weight.put(tiles.weight, rank);
    __syncthreads();
    next_x.fetch(x, first + kStep);
    next_weight.fetch(weight, first + kStep);
    const int depth = left < rank ? min(kStep, width - first) : 0;
#pragma unroll 4
    for (int k = 0; k < depth; k += kSide) {
      add_product<kBackward>(sums, WideTransfer::square(tiles.wide, top, k),
                             WeightTransfer::square(tiles.weight, left, k));
    }
    __syncthreads();
  }
  sums.for_each_pair([&](const Floats<2>& pair, int row, int column) {
    if (top + row < narrow.rows && left + column < rank)
      store(narrow.row(top + row) + left + column, Floats<2>{{pair[0] * scale, pair[1] * scale}});
  });
}

// y = narrow weight, in every `parts`-th step from step `part` on.
template <bool kBackward>
__device__ __forceinline__ void expand(Tiles& tiles, const Part<const Bf16>& narrow,
                                       const Part<const Bf16>& weight, const Part<Bf16>& y, int part,
                                       int parts) {
  static_assert(kRows * (kMostNarrow / kPack) <= kThreads);
  using WeightTransfer = Transfer<kMostNarrow, kBackward>;
  const int thread = static_cast<int>(threadIdx.x);
  const int width = y.columns, rank = narrow.columns;
  WeightTransfer next_weight;
  next_weight.fetch(weight, part * kStep);
  if (const int row = thread / (kMostNarrow / kPack), column = thread % (kMostNarrow / kPack) * kPack;
      row < kRows) {
    *reinterpret_cast<Pack<Bf16, kPack>*>(tiles.narrow + row * kNarrowStride + column) =
        row < narrow.rows && column < rank ? load_pack<kPack>(narrow.row(row) + column) : Pack<Bf16, kPack>{};
  }
  for (int first = part * kStep; first < width; first += parts * kStep) {
    next_weight.put(tiles.weight, rank);
    __syncthreads();
    next_weight.fetch(weight, first + parts * kStep);
    for (int left = thread / kWarpSize * kSide; left < min(kStep, width - first); left += kWarps * kSide) {
#pragma unroll
      for (int top = 0; top < kRows; top += kSide) {
        WarpSums sums;
        for (int k = 0; k < rank; k += kSide) {
          add_product<kBackward>(sums, {tiles.narrow + top * kNarrowStride + k, kNarrowStride},
                                 WeightTransfer::square(tiles.weight, k, left));
        }
        sums.for_each_pair([&](const Floats<2>& pair, int row, int column) {
          Bf16* place = tiles.wide + (top + row) * kWideStride + left + column;
          *reinterpret_cast<Pack<Bf16, 2>*>(place) = pack_as<Bf16>(pair);
        });
      }
    }
    __syncthreads();
    // The next step's first barrier comes before it writes these packs again.
#pragma unroll
    for (int i = 0; i < WideTransfer::kPacks; ++i) {
      const int row = WideTransfer::row_of(i), column = WideTransfer::column_of(i);
      if (row < y.rows && first + column < width)
        store_pack(y.row(row) + first + column, load_pack<kPack>(tiles.wide + row * kWideStride + column));
    }
  }
}

// Calls visit(weight, its first wide column, its first narrow column) for those that are not left out.
template <typename Visit>
__device__ __forceinline__ void for_each_matrix(const Places& places, const View<const Bf16>& first,
                                                const View<const Bf16>& second, const View<const Bf16>& third,
                                                const Visit& visit) {
#pragma unroll 1
  for (int i = 0; i < kMostMatrices; ++i) {
    const auto pick = [i](auto a, auto b, auto c) { return i == 0 ? a : i == 1 ? b : c; };
    const View<const Bf16> weight = pick(first, second, third);
    if (weight.data == nullptr) return;
    visit(Part<const Bf16>{weight.data, static_cast<int>(weight.rows), static_cast<int>(weight.columns),
                           static_cast<int>(weight.stride)},
          pick(places.wide[0], places.wide[1], places.wide[2]),
          pick(places.narrow[0], places.narrow[1], places.narrow[2]));
  }
}

// Either half may be left out, with its matrices. `shrunk` and `narrow` are the same if neither is, and only
// without the first do several blocks, `parts`, share the same tokens.
template <bool kBackward>
__global__ void __launch_bounds__(kThreads, 2)
    lora_kernel(View<const Bf16> x, Places down, View<const Bf16> down0, View<const Bf16> down1,
                View<const Bf16> down2, float scale, View<Bf16> shrunk, View<const Bf16> original,
                View<Bf16> copy, View<const Bf16> narrow, Places up, View<const Bf16> up0,
                View<const Bf16> up1, View<const Bf16> up2, View<Bf16> y, int parts) {
  __shared__ Tiles tiles;
  const int64_t top = int64_t{blockIdx.x / parts} * kRows;
  const auto inputs_of = [](const Part<const Bf16>& weight) {
    return kBackward ? weight.rows : weight.columns;
  };
  const auto outputs_of = [](const Part<const Bf16>& weight) {
    return kBackward ? weight.columns : weight.rows;
  };

  if (const int64_t row = top + threadIdx.x / (kThreads / kRows); row < copy.rows) {
    for (int64_t column = threadIdx.x % (kThreads / kRows) * kPack; column < copy.columns;
         column += kThreads / kRows * kPack)
      store_pack(copy.row(row) + column, load_pack<kPack>(original.row(row) + column));
  }
  for_each_matrix(down, down0, down1, down2,
                  [&](const Part<const Bf16>& weight, int wide_first, int narrow_first) {
                    shrink<kBackward>(tiles, block_part(x, top, wide_first, inputs_of(weight)), weight, scale,
                                      block_part(shrunk, top, narrow_first, outputs_of(weight)));
                  });
  __syncthreads();
  for_each_matrix(up, up0, up1, up2, [&](const Part<const Bf16>& weight, int wide_first, int narrow_first) {
    expand<kBackward>(tiles, block_part(narrow, top, narrow_first, inputs_of(weight)), weight,
                      block_part(y, top, wide_first, outputs_of(weight)),
                      static_cast<int>(blockIdx.x % parts), parts);
  });
}

// Whole packs of bf16, a rank that the tiles hold, and parts that 32 bits count.
bool suits(const ops::LoraMatrices& matrices, const ConstTensor& wide, const ConstTensor& narrow) {
  if (matrices.count > kMostMatrices) return false;
  return std::ranges::all_of(matrices.all(), [&](const ops::LoraMatrices::Matrix& matrix) {
    return wide.dtype == DType::bf16 &&
           std::max({matrix.weight.extent_bytes(), kRows * wide.stride, kRows * narrow.stride}) <=
               kMaxRowColumns &&
           matrix.narrow.count <= kMostNarrow && matrix.wide.count % kPack == 0 &&
           matrix.narrow.count % kPack == 0 &&
           rows_aligned(matrix.weight, wide.slice_columns(matrix.wide), narrow.slice_columns(matrix.narrow));
  });
}

int64_t steps_of(const ops::LoraMatrices& matrices) {
  int64_t steps = 0;
  for (const ops::LoraMatrices::Matrix& matrix : matrices.all()) steps += divide_up(matrix.wide.count, kStep);
  return steps;
}

// A few blocks cannot keep the memory busy, where cuBLAS would split their rows' sums over many. That costs
// nothing only if the walk takes no longer than the launches that it saves.
bool has_blocks_enough(int64_t tokens, int64_t steps, const Gpu& gpu) {
  constexpr int64_t kShortWalk = 8;
  return 2 * divide_up(tokens, kRows) >= gpu.multiprocessors || steps <= kShortWalk;
}

Places places_of(const ops::LoraMatrices& matrices) {
  Places places = {};
  for (int i = 0; i < matrices.count; ++i) {
    places.wide[i] = static_cast<int>(matrices.places[i].wide.first);
    places.narrow[i] = static_cast<int>(matrices.places[i].narrow.first);
  }
  return places;
}

bool launch_if_it_suits(const ops::LoraShrink& down, const ops::LoraExpand& up,
                        const LaunchContext& context) {
  const bool shrinks = down.matrices.count > 0;
  const int64_t tokens = shrinks ? down.x.rows : up.y.rows,
                steps = steps_of(down.matrices) + steps_of(up.matrices);
  if (!context.gpu.fuses_products || !suits(down.matrices, down.x, down.narrow) ||
      !suits(up.matrices, up.y, up.narrow) || !rows_aligned(down.copy.x, down.copy.y) ||
      (shrinks && !has_blocks_enough(tokens, steps, context.gpu))) {
    return false;
  }
  constexpr int64_t kBlocksPerMultiprocessor = 8;
  const int64_t row_blocks = divide_up(tokens, kRows);
  const int64_t parts =
      shrinks ? 1
              : std::min(divide_up(kBlocksPerMultiprocessor * context.gpu.multiprocessors, row_blocks),
                         divide_up(steps, up.matrices.count));
  const auto weight = [](const ops::LoraMatrices& matrices, int i) {
    return i < matrices.count ? matrices.places[i].weight : ConstTensor();
  };
  launch("lora", (shrinks ? down.matrices : up.matrices).backward ? lora_kernel<true> : lora_kernel<false>,
         {grid_of(row_blocks * parts), dim3(kThreads)}, context.stream, down.x, places_of(down.matrices),
         weight(down.matrices, 0), weight(down.matrices, 1), weight(down.matrices, 2), down.scale,
         down.narrow, down.copy.x, down.copy.y, up.narrow, places_of(up.matrices), weight(up.matrices, 0),
         weight(up.matrices, 1), weight(up.matrices, 2), up.y, static_cast<int>(parts));
  return true;
}

}  // namespace

// Also where it saves no launch: recomputation shrinks without expanding, and must give the pair's bits.
bool launch_lora(const ops::LoraShrink& op, const LaunchContext& context) {
  return launch_if_it_suits(op, {}, context);
}

bool launch_lora(const ops::LoraExpand& op, const LaunchContext& context) {
  return op.matrices.count > 1 && launch_if_it_suits({}, op, context);
}

bool launch_lora_pair(const Op& first, const Op& second, const LaunchContext& context) {
  const auto* down = std::get_if<ops::LoraShrink>(&first);
  if (down == nullptr) return false;
  const auto& up = std::get<ops::LoraExpand>(second);
  STRATA_CHECK(up.narrow.data == down->narrow.data && up.matrices.backward == down->matrices.backward);
  return launch_if_it_suits(*down, up, context);
}

void preload_lora() {
  preload(lora_kernel<false>);
  preload(lora_kernel<true>);
}

}  // namespace strata::cuda
