// A thread keeps a packed block of b in its second-level cache, and passes strips of a through it, a tile of
// c at a time. While it multiplies it fetches and packs the next strip, so it seldom waits for memory.
//
// oneDNN is not used for this because it has no bf16 products for AVX2 or NEON, cannot even out unequal
// cores, and is slower at training shapes: benchmarks/cpu_kernels shows both side by side.

#include "core/cpu/product.h"

#include <unistd.h>

#include <memory>

#include "core/cpu/product_schedule.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/product.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/packing-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kTileRows = kHas32Registers ? 8 : 4;
constexpr int64_t kTileVectors = 3;
constexpr int64_t kTileColumns = kTileVectors * kLanes;
constexpr int64_t kStageDepth = 384;
constexpr int64_t kStepsPerPrefetch = kStageDepth / LineOffsets::kCount;
constexpr int64_t kMostColumns = 768;
constexpr int64_t kStripStride = kStageDepth + 16;  // keeps a tile's rows in different cache sets

// A bf16 result is summed in scratch, which limits the rows of a task.
constexpr int64_t kMostBf16Rows = 512;

struct ThreadMemory {
  StripQueue queue;
  float block[kStageDepth * kMostColumns];
  float strips[2][kStripRows * kStripStride];
};

int64_t thread_bytes(DType result) {
  const int64_t sums = result == DType::f32 ? 0 : kMostBf16Rows * kMostColumns;
  return static_cast<int64_t>(sizeof(ThreadMemory) + sums * sizeof(float));
}

// c = the tile's sums + bias + addend
struct TileResult {
  float* c;
  int64_t stride, rows, columns;
  const float* bias;    // optional
  const float* addend;  // optional
  int64_t addend_stride;

  void move_right() {
    c += kTileColumns;
    if (bias != nullptr) bias += kTileColumns;
    if (addend != nullptr) addend += kTileColumns;
  }
};

HWY_NOINLINE void write_edge_tile(const float* sums, const TileResult& to) {
  for (int64_t row = 0; row < to.rows; ++row) {
    for_each_vector(to.columns, [&](int64_t i, int64_t n) STRATA_INLINE {
      Vector sum = load(sums + row * kTileColumns + i);
      if (to.bias != nullptr) sum = sum + load(to.bias + i, n);
      if (to.addend != nullptr) sum = sum + load(to.addend + row * to.addend_stride + i, n);
      store(sum, to.c + row * to.stride + i, n);
    });
  }
}

HWY_INLINE void write_tile(Tile<kTileRows, kTileVectors>& tile, const TileResult& to) {
  if (to.rows < kTileRows || to.columns < kTileColumns) {
    HWY_ALIGN float sums[kTileRows * kTileColumns];
    tile.write(sums, kTileColumns);
    write_edge_tile(sums, to);
    return;
  }
  if (to.bias != nullptr) tile.add(to.bias, 0);
  if (to.addend != nullptr) tile.add(to.addend, to.addend_stride);
  tile.write(to.c, to.stride);
}

// a: element (row, k) is at row * Stride + k * Step. b: [depth, kTileColumns].
template <int64_t Stride, int64_t Step>
HWY_NOINLINE void multiply_tile(const float* a, const float* b, int64_t depth, Upcoming first,
                                Upcoming second, const TileResult& to) {
  Tile<kTileRows, kTileVectors> tile;
  for (int64_t line = 0; depth >= kStepsPerPrefetch; depth -= kStepsPerPrefetch, ++line) {
    STRATA_UNROLL
    for (int64_t step = 0; step < kStepsPerPrefetch; ++step, a += Step, b += kTileColumns) {
      if (step == 0) first.prefetch(line);
      if (step == kStepsPerPrefetch / 2) second.prefetch(line);
      tile.add_outer_product(a, Stride, b);
    }
  }
  for (; depth > 0; --depth, a += Step, b += kTileColumns) tile.add_outer_product(a, Stride, b);
  write_tile(tile, to);
}

// The part of a factor at [first, first + count) along its own side of c, and [k, k + depth) along the sum.
ConstTensor part_of(const ConstTensor& factor, bool depth_is_rows, int64_t first, int64_t count, int64_t k,
                    int64_t depth) {
  return depth_is_rows ? factor.slice_rows(k, depth).slice_columns(first, count)
                       : factor.slice_rows(first, count).slice_columns(k, depth);
}

Product part_of(Product p, int64_t top, int64_t rows, int64_t left, int64_t columns) {
  p.a = part_of(p.a, p.a_transposed, top, rows, 0, p.depth());
  p.b = part_of(p.b, !p.b_transposed, left, columns, 0, p.depth());
  if (!p.bias.empty()) p.bias = p.bias.slice_columns(left, columns);
  if (!p.addend.empty()) p.addend = p.addend.slice_rows(top, rows).slice_columns(left, columns);
  p.c = p.c.slice_rows(top, rows).slice_columns(left, columns);
  return p;
}

int64_t stages_of(const Product& p) {
  return std::max<int64_t>(1, divide_up(p.depth(), kStageDepth));
}

// Multiplies the strips that a queue gives it. c is fp32 and at most kMostColumns wide; the factors are of T.
template <typename T>
class StripMultiplier {
 public:
  StripMultiplier(const Product& product, ThreadMemory& memory)
      : p_(product),
        memory_(memory),
        stage_depth_(round_up(divide_up(p_.depth(), stages_of(p_)), 16)),
        slice_rows_(divide_up(p_.a_transposed ? stage_depth_ : kStripRows,
                              divide_up(p_.c.columns, kTileColumns) * kStripRows / kTileRows - 1)),
        slice_lines_(p_.a.dtype, slice_rows_, p_.a_transposed ? kStripRows : stage_depth_, p_.a.stride),
        tile_lines_(DType::f32, kTileRows, kTileColumns, p_.c.stride) {}

  void run(StripQueue& queue) {
    int64_t packed_stage = -1;
    for (std::optional<Strip> next = start_packing(queue); next;) {
      const Strip strip = *next;
      packer_.finish();
      std::swap(packing_, packed_);
      next = start_packing(queue);
      if (strip.stage != packed_stage) pack_block(strip.stage);
      packed_stage = strip.stage;
      for (int64_t row = 0; row < strip.rows; row += kTileRows) multiply_tiles(strip, row);
    }
  }

 private:
  int64_t depth_of(int64_t stage) const { return std::min(stage_depth_, p_.depth() - stage * stage_depth_); }

  std::optional<Strip> start_packing(StripQueue& queue) {
    const std::optional<Strip> strip = queue.next();
    if (!strip) return strip;
    const ConstTensor part = part_of(p_.a, p_.a_transposed, strip->top, strip->rows,
                                     strip->stage * stage_depth_, depth_of(strip->stage));
    packer_ = {p_.a_transposed ? pack_panels<kTileRows, T> : pack_rows<kStripStride, T>, part, packing_,
               slice_rows_};
    return strip;
  }

  void pack_block(int64_t stage) {
    const ConstTensor part =
        part_of(p_.b, !p_.b_transposed, 0, p_.c.columns, stage * stage_depth_, depth_of(stage));
    const auto pack =
        p_.b_transposed ? pack_transposed_panels<kTileColumns, T> : pack_panels<kTileColumns, T>;
    pack(part, 0, part.rows, memory_.block);
  }

  // One row of tiles, `row` rows into the strip.
  void multiply_tiles(const Strip& strip, int64_t row) {
    const int64_t depth = depth_of(strip.stage);
    const ConstTensor addend = strip.stage == 0 ? p_.addend : p_.c;
    TileResult to = {.c = row_of<float>(p_.c, strip.top + row),
                     .stride = p_.c.stride,
                     .rows = std::min(kTileRows, strip.rows - row),
                     .bias = strip.stage == 0 && !p_.bias.empty() ? row_of<float>(p_.bias, 0) : nullptr,
                     .addend = addend.empty() ? nullptr : row_of<float>(addend, strip.top + row),
                     .addend_stride = addend.stride};
    const auto multiply = p_.a_transposed ? multiply_tile<1, kTileRows> : multiply_tile<kStripStride, 1>;
    const float* a = packed_ + row * (p_.a_transposed ? depth : kStripStride);
    for (int64_t left = 0; left < p_.c.columns; left += kTileColumns) {
      if (left > 0) to.move_right();
      to.columns = std::min(kTileColumns, p_.c.columns - left);
      multiply(a, memory_.block + left * depth, depth, {packer_.next_slice(), &slice_lines_},
               {to.addend != nullptr ? to.addend : to.c, &tile_lines_}, to);
      packer_.pack_slice();
    }
  }

  Product p_;
  ThreadMemory& memory_;
  int64_t stage_depth_;
  int64_t slice_rows_;  // of the next strip, packed after each tile
  LineOffsets slice_lines_, tile_lines_;
  float* packing_ = memory_.strips[0];
  float* packed_ = memory_.strips[1];
  Packer packer_;
};

// The sums lie in this thread's scratch until they are rounded, so no other thread can take them over.
void compute_bf16(const Product& p, ThreadMemory& memory) {
  const Tensor sums =
      Tensor::matrix(reinterpret_cast<std::byte*>(&memory + 1), DType::f32, p.c.rows, p.c.columns);
  StripQueue queue;
  queue.assign({.rows = p.c.rows}, stages_of(p));
  StripMultiplier<Bf16>({p.a, p.a_transposed, p.b, p.b_transposed, {}, {}, sums}, memory).run(queue);
  for (int64_t row = 0; row < sums.rows; ++row) {
    float* sum = row_of<float>(sums, row);
    if (!p.bias.empty()) add_to(p.bias.as<Bf16>(), sum, sums.columns);
    if (!p.addend.empty()) add_to(row_of<Bf16>(p.addend, row), sum, sums.columns);
    convert(sum, row_of<Bf16>(p.c, row), sums.columns);
  }
}

void compute(const Product& p, const Assignment& part, ThreadMemory& memory) {
  if (p.c.dtype == DType::bf16)
    return compute_bf16(part_of(p, part.top, part.rows, part.left, part.columns), memory);
  memory.queue.assign(part, stages_of(p));
  with_type(p.a.dtype, [&]<typename T>(T) {
    StripMultiplier<T>(part_of(p, 0, p.c.rows, part.left, part.columns), memory).run(memory.queue);
  });
}

Extent largest_task(const Product& p) {
  // The block of b gets half of the cache. Not every system tells its size.
  static const int64_t cache_bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
  const int64_t block_bytes = (cache_bytes > 0 ? cache_bytes : int64_t{1} << 19) / 2;
  return {p.c.dtype == DType::f32 ? p.c.rows : kMostBf16Rows,
          std::clamp(block_bytes / (kStageDepth * size_of(DType::f32)), kTileColumns, kMostColumns)};
}

void multiply_packed(const Product& p, const Workers& workers) {
  if (p.c.empty()) return;
  constexpr int64_t kSmallestSharedProduct = int64_t{1} << 20;
  const int threads = p.c.elements() * p.depth() < kSmallestSharedProduct ? 1 : workers.threads();
  const Extent size =
      choose_task_size({p.c.rows, p.c.columns}, {kTileRows, kTileColumns}, largest_task(p), threads);
  const int64_t across = divide_up(p.c.columns, size.columns);
  const int64_t tasks = across * divide_up(p.c.rows, size.rows);

  const auto memory_of = [&](int64_t thread) -> ThreadMemory& {
    return *reinterpret_cast<ThreadMemory*>(workers.scratch<std::byte>() + thread * thread_bytes(p.c.dtype));
  };
  for (int thread = 0; thread < workers.threads(); ++thread) std::construct_at(&memory_of(thread).queue);

  // The tasks after the last are to help the threads that are still busy.
  workers.for_each_task(tasks + threads - 1, [&](int64_t task, int thread) {
    if (task < tasks) {
      const int64_t top = task / across * size.rows, left = task % across * size.columns;
      compute(p, {top, std::min(size.rows, p.c.rows - top), left, std::min(size.columns, p.c.columns - left)},
              memory_of(thread));
      return;
    }
    for (int other = 1; other < threads; ++other) {
      StripQueue& busy = memory_of((thread + other) % threads).queue;
      while (const std::optional<Assignment> stolen = busy.steal()) compute(p, *stolen, memory_of(thread));
    }
  });
}

}  // namespace
}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strata::cpu {

HWY_EXPORT(multiply_packed);
HWY_EXPORT(thread_bytes);

void multiply(const Product& product, const Workers& workers) {
  HWY_DYNAMIC_DISPATCH(multiply_packed)(product, workers);
}

int64_t product_scratch_bytes(DType result, int threads) {
  return threads * HWY_DYNAMIC_DISPATCH(thread_bytes)(result);
}

}  // namespace strata::cpu
#endif
