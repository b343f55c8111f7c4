// A block stays on its multiprocessor and draws tile after tile of 128 x 256 sums. Its warps form a
// pipeline through shared memory: one fetches operands, eight multiply and round to bf16, and three do for
// the tile before what the activation's own kernel would. Two blocks form a cluster: they take neighbouring
// rows, and each fetches half of the weights for both. LoRA's second product is a few more steps of each sum.

#ifdef __CUDACC__  // no other compiler, and no linter, can read this

#include <dlfcn.h>

#include <algorithm>
#include <variant>

#include "core/cuda/hopper/gated_product.h"
#include "core/cuda/hopper/instructions.cuh"
#include "core/cuda/hopper/pipeline.h"
#include "core/cuda/kernels/curve.cuh"
#include "core/cuda/kernels/kernels.h"
#include "core/cuda/launch.cuh"
#include "core/cuda/pack.cuh"
#include "core/cuda/tile_order.h"

namespace strata::cuda::hopper {
namespace {

constexpr int kBox = 64;  // operands move in squares of this side
constexpr int kTileRows = 2 * kBox;
constexpr int kTileColumns = 4 * kBox;
constexpr int kMultiplyingThreads = 2 * kWarpgroupThreads;
constexpr int kFinishingThreads = 3 * kWarpSize;  // more would leave too few registers for the sums
constexpr int kThreads = kMultiplyingThreads + kFinishingThreads + kWarpSize;
constexpr int kPack = 8;
constexpr int kBandRows = 8;
constexpr int64_t kMaxSide = int64_t{1} << 22;  // keeps the count of tiles within 32 bits

struct alignas(1024) Stage {
  Bf16 a[kTileRows / kBox][kBox][kBox];
  Bf16 b[kTileColumns / kBox][kBox][kBox];
};

struct Shared {
  Stage stages[kStages];
  Bf16 tile[kTileRows][kTileColumns + kPack];  // the padding spreads a column over the banks
  Pipeline<Barrier> pipeline;
};

constexpr int kSharedBytes = sizeof(Shared) + alignof(Shared);

// The factors of `steps` steps of each sum. Block i of a cluster fetches from b[i], which starts at
// first_depth[i] of a's columns. Where it has none, as before its start, zeros arrive.
struct Factors {
  CUtensorMap a, b[kClusterBlocks];
  int first_depth[kClusterBlocks];
  int steps;
};

// A tile is 128 columns of the gate, which the first block of a cluster fetches, and the same of up.
template <typename Curve>
struct Forward {
  static constexpr bool kDepthInRows = false;
  static constexpr int kColumns = kTileColumns / 2;

  View<Bf16> raised;     // [T, 2 * width]
  View<Bf16> activated;  // [T, width]

  __device__ static int weight_of(int column, int box) { return column + box % 2 * kBox; }

  template <typename Wait>
  __device__ void finish(const Shared& shared, const Wait& wait_for_tile, int first_row, int first_column,
                         int thread) const {
    constexpr int row_threads = kColumns / kPack;
    const int in_tile = thread % row_threads * kPack;
    const int column = first_column + in_tile;
    const int rows =
        column < activated.columns ? min(kTileRows, static_cast<int>(raised.rows) - first_row) : 0;
    wait_for_tile();
#pragma unroll 4
    for (int row = thread / row_threads; row < rows; row += kFinishingThreads / row_threads) {
      const Pack<Bf16, kPack> gate_pack = load_pack<kPack>(&shared.tile[row][in_tile]);
      const Pack<Bf16, kPack> up_pack = load_pack<kPack>(&shared.tile[row][kColumns + in_tile]);
      const Floats<kPack> gate = unpack(gate_pack), up = unpack(up_pack);
      Floats<kPack> result;
#pragma unroll
      for (int i = 0; i < kPack; ++i) result[i] = Curve::value(gate[i]) * up[i];
      store_pack(raised.row(first_row + row) + column, gate_pack);
      store_pack(raised.row(first_row + row) + activated.columns + column, up_pack);
      store(activated.row(first_row + row) + column, result);
    }
  }
};

// A tile is 256 columns of the activation's gradient, which never reaches memory.
template <typename Curve>
struct Backward {
  static constexpr bool kDepthInRows = true;
  static constexpr int kColumns = kTileColumns;

  View<const Bf16> raised;  // [T, 2 * width]
  View<Bf16> d_raised;

  __device__ static int weight_of(int column, int box) { return column + box * kBox; }

  // Loads run ahead by several rows, and the first ones start before the tile is there.
  template <typename Wait>
  __device__ void finish(const Shared& shared, const Wait& wait_for_tile, int first_row, int first_column,
                         int thread) const {
    constexpr int row_threads = kColumns / kPack, step = kFinishingThreads / row_threads, ahead = 4;
    const int width = static_cast<int>(raised.columns / 2);
    const int in_tile = thread % row_threads * kPack;
    const int column = first_column + in_tile;
    const int rows = column < width ? min(kTileRows, static_cast<int>(raised.rows) - first_row) : 0;
    Pack<Bf16, kPack> gates[ahead] = {}, ups[ahead] = {};
    const auto fetch = [&](int slot, int row) {
      if (row >= rows) return;
      gates[slot] = load_pack<kPack>(raised.row(first_row + row) + column);
      ups[slot] = load_pack<kPack>(raised.row(first_row + row) + width + column);
    };
#pragma unroll
    for (int slot = 0; slot < ahead; ++slot) fetch(slot, thread / row_threads + slot * step);
    wait_for_tile();

#pragma unroll 1
    for (int first = thread / row_threads; first < rows; first += ahead * step) {
      Pack<Bf16, kPack> gate_packs[ahead], up_packs[ahead];
#pragma unroll
      for (int slot = 0; slot < ahead; ++slot) {
        gate_packs[slot] = gates[slot];
        up_packs[slot] = ups[slot];
        fetch(slot, first + (ahead + slot) * step);
      }
#pragma unroll
      for (int slot = 0; slot < ahead; ++slot) {
        const int row = first + slot * step;
        const Floats<kPack> gate = unpack(gate_packs[slot]), up = unpack(up_packs[slot]);
        const Floats<kPack> gradient = load<kPack>(&shared.tile[min(row, kTileRows - 1)][in_tile]);
        Floats<kPack> dgate, dup;
#pragma unroll
        for (int i = 0; i < kPack; ++i) {
          dgate[i] = gradient[i] * up[i] * Curve::slope(gate[i]);
          dup[i] = gradient[i] * Curve::value(gate[i]);
        }
        if (row >= rows) continue;
        store(d_raised.row(first_row + row) + column, dgate);
        store(d_raised.row(first_row + row) + width + column, dup);
      }
    }
  }
};

// The first row and column of this block's part of a tile.
template <typename Direction>
__device__ __forceinline__ TileOrder::Place corner_of(const TileOrder& order, int tile) {
  const TileOrder::Place place = order.place(tile);
  return {(place.row * kClusterBlocks + static_cast<int>(blockIdx.x % kClusterBlocks)) * kTileRows,
          place.column * Direction::kColumns};
}

// Starts this block's copies for one step of the tile at (row, column).
template <typename Direction>
__device__ __forceinline__ void fetch_step(const Factors& factors, int step, int row, int column,
                                           Stage& stage, Barrier& full) {
  const int block = blockIdx.x % kClusterBlocks;
  const int k = step * kBox, own_k = k - factors.first_depth[block];
  full.arrive_and_expect(sizeof(Stage));
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    copy_box(factors.a, row + half * kBox, k, stage.a[half], full);
    const int box = block * 2 + half, weight = Direction::weight_of(column, box);
    copy_box_to_both(factors.b[block], Direction::kDepthInRows ? own_k : weight,
                     Direction::kDepthInRows ? weight : own_k, stage.b[box], full);
  }
}

// One thread.
template <typename Direction>
__device__ __forceinline__ void fetch_operands(Shared& shared, const Factors& own, const Factors& adapters,
                                               const TileOrder& order, unsigned* drawn_tiles) {
  const auto draw = [&] { return static_cast<int>(atomicInc(drawn_tiles, ~0U)); };
  shared.pipeline.fetch(
      order.count(), own.steps + adapters.steps, blockIdx.x % kClusterBlocks, draw, [&](int tile) {
        return [&, corner = corner_of<Direction>(order, tile)](int step, int stage, Barrier& full) {
          const bool is_own = step < own.steps;
          fetch_step<Direction>(is_own ? own : adapters, is_own ? step : step - own.steps, corner.row,
                                corner.column, shared.stages[stage], full);
        };
      });
}

// Two warpgroups, each for half of the tile's rows.
template <typename Direction>
__device__ __forceinline__ void multiply_tiles(Shared& shared, int tiles, int steps, int half, int thread) {
  Sums sums{};
  const auto multiply_step = [&](int step, int index) {
    const Stage& stage = shared.stages[index];
    sums.begin();
#pragma unroll
    for (int i = 0; i < kBox; i += 16) {
      const Bf16* b = Direction::kDepthInRows ? &stage.b[0][i][0] : &stage.b[0][0][i];
      sums.multiply<Direction::kDepthInRows>(describe_operand(&stage.a[half][0][i]), describe_operand(b),
                                             step + i > 0);
    }
    sums.finish();
  };
  shared.pipeline.multiply(tiles, steps, thread % kWarpSize, multiply_step, [&] {
    const int row = half * kBox + thread / kWarpSize * 16 + thread % kWarpSize / 4;
#pragma unroll
    for (int i = 0; i < 128; i += 2) {
      *reinterpret_cast<__nv_bfloat162*>(&shared.tile[row + i % 4 * 4][i / 4 * 8 + thread % 4 * 2]) =
          __floats2bfloat162_rn(sums.values[i], sums.values[i + 1]);
    }
  });
}

template <typename Direction>
__global__ void __cluster_dims__(kClusterBlocks, 1, 1) __launch_bounds__(kThreads, 1)
    gated_product_kernel(const __grid_constant__ Factors own, const __grid_constant__ Factors adapters,
                         TileOrder order, unsigned* drawn_tiles, Direction direction) {
  extern __shared__ std::byte memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory + -shared_address(memory) % alignof(Shared));
  if (threadIdx.x == 0)
    shared.pipeline.initialize(kMultiplyingThreads / kWarpSize, kMultiplyingThreads, kFinishingThreads);
  publish_barriers();

  // The shuffle tells the compiler that a warp agrees on this.
  const int warp_start = __shfl_sync(0xffffffffU, threadIdx.x, 0);
  if (warp_start < kMultiplyingThreads) {
    multiply_tiles<Direction>(shared, order.count(), own.steps + adapters.steps,
                              warp_start / kWarpgroupThreads, threadIdx.x % kWarpgroupThreads);
  } else if (warp_start < kMultiplyingThreads + kFinishingThreads) {
    shared.pipeline.finish(order.count(), [&](int tile, const auto& wait_for_tile) {
      const TileOrder::Place corner = corner_of<Direction>(order, tile);
      direction.finish(shared, wait_for_tile, corner.row, corner.column, threadIdx.x - kMultiplyingThreads);
    });
  } else if (threadIdx.x == kThreads - 1) {
    fetch_operands<Direction>(shared, own, adapters, order, drawn_tiles);
  }
}

// The plug-in does not link the driver, which the runtime has loaded by now.
CUtensorMap boxes_of(const ConstTensor& matrix) {
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL), "cuTensorMapEncodeTiled"));
  STRATA_CHECK(encode != nullptr);
  const cuuint64_t extents[] = {static_cast<cuuint64_t>(matrix.columns),
                                static_cast<cuuint64_t>(matrix.rows)};
  const cuuint64_t row_bytes = (matrix.rows > 1 ? matrix.stride : matrix.columns) * sizeof(Bf16);
  const cuuint32_t box[] = {kBox, kBox}, steps[] = {1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, const_cast<std::byte*>(matrix.data), extents,
             &row_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw Error("cuTensorMapEncodeTiled failed with error {}.", int{status});
  return map;
}

// `first` and `second` are the matrices that the two blocks of a cluster fetch from.
Factors factors_of(const ConstTensor& a, const ops::LoraMatrices::Matrix& first,
                   const ops::LoraMatrices::Matrix& second) {
  return {boxes_of(a),
          {boxes_of(first.weight), boxes_of(second.weight)},
          {static_cast<int>(first.narrow.first), static_cast<int>(second.narrow.first)},
          static_cast<int>(divide_up(a.columns, kBox))};
}

template <typename Direction>
void launch_product(const ConstTensor& a, const ConstTensor& first_b, const ConstTensor& second_b,
                    const ops::LoraExpand& adapters, int64_t width, const Direction& direction,
                    const LaunchContext& context) {
  const TileOrder order{static_cast<int>(divide_up(a.rows, kClusterBlocks * kTileRows)),
                        static_cast<int>(divide_up(width, Direction::kColumns)), kBandRows};
  const int clusters = std::min(order.count(), context.gpu.multiprocessors / kClusterBlocks);
  const auto matrices = adapters.matrices.all();
  const Tensor drawn_tiles = ScratchSpace(context.scratch).take(DType::i32, 1, 1);  // in cuBLAS's place
  run(ops::Zero{drawn_tiles}, context);
  gated_product_kernel<<<clusters * kClusterBlocks, kThreads, kSharedBytes, context.stream>>>(
      factors_of(a, {first_b}, {second_b}),
      matrices.empty() ? Factors{} : factors_of(adapters.narrow, matrices.front(), matrices.back()), order,
      drawn_tiles.as<unsigned>(), direction);
  check(cudaGetLastError(), "gated_product");
}

template <typename Direction>
void prepare() {
  check(cudaFuncSetAttribute(gated_product_kernel<Direction>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             kSharedBytes),
        "loading a kernel");
  preload(gated_product_kernel<Direction>);
}

// Whole packs of bf16, and rows and columns that 32 bits count.
bool suits(const std::initializer_list<ConstTensor>& operands) {
  return std::all_of(operands.begin(), operands.end(), [](const ConstTensor& operand) {
    return operand.dtype == DType::bf16 && !operand.empty() && operand.columns % kPack == 0 &&
           rows_aligned(operand) && std::max(operand.rows, operand.columns) <= kMaxSide;
  });
}

// There are none, or they have one matrix for each of `parts` equal parts of the product's columns.
bool suits(const ops::LoraExpand& adapters, int parts, const ConstTensor& product) {
  if (adapters.matrices.count == 0) return true;
  STRATA_CHECK(adapters.y.data == product.data);
  for (int part = 0; const auto& [weight, wide, narrow] : adapters.matrices.all()) {
    if (part == parts || wide != part_of(product.columns, parts, part++) || narrow.first % kPack != 0 ||
        !suits({weight, adapters.narrow}))
      return false;
  }
  return adapters.matrices.count == parts;
}

bool launch_pair(const ops::Linear& product, const ops::LoraExpand& adapters,
                 const ops::Activation& activation, const LaunchContext& context) {
  if (activation.x.columns == activation.y.columns || !product.bias.empty() || !product.residual.empty() ||
      !suits({product.x, product.weight, product.y, activation.y}) || !suits(adapters, 2, product.y)) {
    return false;
  }
  STRATA_CHECK(activation.x.data == product.y.data);
  const int64_t width = activation.y.columns;
  with_curve(activation.kind, [&]<typename Curve>(Curve) {
    launch_product(product.x, product.weight.slice_rows(0, width), product.weight.slice_rows(width, width),
                   adapters, width, Forward<Curve>{view_of<Bf16>(product.y), view_of<Bf16>(activation.y)},
                   context);
  });
  return true;
}

bool launch_pair(const ops::LinearBackwardInput& product, const ops::LoraExpand& adapters,
                 const ops::ActivationBackward& activation, const LaunchContext& context) {
  if (product.accumulate || activation.x.columns == activation.dy.columns ||
      !suits({product.dy, product.weight, activation.x, activation.dx}) || !suits(adapters, 1, product.dx)) {
    return false;
  }
  STRATA_CHECK(activation.dy.data == product.dx.data);
  with_curve(activation.kind, [&]<typename Curve>(Curve) {
    launch_product(product.dy, product.weight, product.weight, adapters, activation.dy.columns,
                   Backward<Curve>{view_of<const Bf16>(activation.x), view_of<Bf16>(activation.dx)}, context);
  });
  return true;
}

template <typename Product, typename Activation>
bool launch_if(const Op& product, const ops::LoraExpand& adapters, const Op& activation,
               const LaunchContext& context) {
  return std::holds_alternative<Product>(product) &&
         launch_pair(std::get<Product>(product), adapters, std::get<Activation>(activation), context);
}

}  // namespace

bool launch_gated_product(const Op& product, const ops::LoraExpand& adapters, const Op& activation,
                          const LaunchContext& context) {
  return context.gpu.fuses_products && context.gpu.has_hopper_kernels &&
         (launch_if<ops::Linear, ops::Activation>(product, adapters, activation, context) ||
          launch_if<ops::LinearBackwardInput, ops::ActivationBackward>(product, adapters, activation,
                                                                       context));
}

void preload_gated_product(const Gpu& gpu) {
  if (!gpu.has_hopper_kernels) return;
  for_each_curve([]<typename Curve>(Curve) {
    prepare<Forward<Curve>>();
    prepare<Backward<Curve>>();
  });
}

}  // namespace strata::cuda::hopper

#endif
