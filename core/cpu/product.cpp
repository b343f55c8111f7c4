// A thread keeps a packed block of b in its second-level cache, and passes strips of a through it, a tile of
// c at a time. While it multiplies it fetches and packs the next strip, so it seldom waits for memory.
//
// oneDNN is not used for this because it has no bf16 products for AVX2 or NEON, cannot even out unequal
// cores, and is slower at training shapes: benchmarks/cpu_kernels shows both side by side.

#include "core/cpu/product.h"

#include <unistd.h>

#include <array>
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
constexpr int64_t kStageWords = 384;
constexpr int64_t kStepsPerPrefetch = kStageWords / LineOffsets::kCount;
constexpr int64_t kMostColumns = 768;
constexpr int64_t kStripStride = kStageWords + 16;  // keeps a tile's rows in different cache sets

// Between stages, the sums of a bf16 result lie in scratch. This limits the size of a task.
constexpr int64_t kMostPartialSums = 1024 * kMostColumns;

struct ThreadMemory {
  StripQueue queue;
  float block[kStageWords * kMostColumns];
  float strips[2][kStripRows * kStripStride];
};

int64_t thread_bytes(DType result) {
  const int64_t sums = result == DType::f32 ? 0 : kMostPartialSums;
  return static_cast<int64_t>(sizeof(ThreadMemory) + sums * sizeof(float));
}

// Where a row of tiles lies in a matrix of either dtype.
template <typename Byte>
struct TileRow {
  Byte* start = nullptr;  // null if there is no such matrix
  int64_t stride = 0;
  DType dtype = DType::f32;

  TileRow() = default;
  TileRow(const TensorView<Byte>& matrix, int64_t top) : stride(matrix.stride), dtype(matrix.dtype) {
    if (!matrix.empty()) start = matrix.data + top * stride * size_of(dtype);
  }

  HWY_INLINE Byte* at(int64_t left) const { return start + left * (dtype == DType::f32 ? 4 : 2); }

  // Calls body with a typed pointer to the tile that starts at column `left`, if there is one.
  template <typename Body>
  HWY_INLINE void visit(int64_t left, const Body& body) const {
    using Single = std::conditional_t<std::is_const_v<Byte>, const float, float>;
    using Half = std::conditional_t<std::is_const_v<Byte>, const Bf16, Bf16>;
    if (start == nullptr) return;
    dtype == DType::f32 ? body(reinterpret_cast<Single*>(start) + left)
                        : body(reinterpret_cast<Half*>(start) + left);
  }
};

// c = the tile's sums + bias + addend
struct TileResult {
  TileRow<std::byte> c;
  TileRow<const std::byte> bias, addend;  // optional
  int64_t rows = 0, left = 0, columns = 0;
};

HWY_NOINLINE void write_edge_tile(float* sums, const TileResult& to) {
  for (int64_t row = 0; row < to.rows; ++row, sums += kTileColumns) {
    to.bias.visit(to.left, [&](auto* bias) HWY_ATTR { add_to(bias, sums, to.columns); });
    to.addend.visit(
        to.left, [&](auto* addend) HWY_ATTR { add_to(addend + row * to.addend.stride, sums, to.columns); });
    to.c.visit(to.left, [&](auto* c) HWY_ATTR { convert(sums, c + row * to.c.stride, to.columns); });
  }
}

template <typename Format>
HWY_INLINE void write_tile(Tile<kTileRows, kTileVectors, Format>& tile, const TileResult& to) {
  if (to.rows < kTileRows || to.columns < kTileColumns) {
    HWY_ALIGN float sums[kTileRows * kTileColumns];
    tile.write(sums, kTileColumns);
    write_edge_tile(sums, to);
    return;
  }
  to.bias.visit(to.left, [&](auto* bias) STRATA_INLINE { tile.add(bias, 0); });
  to.addend.visit(to.left, [&](auto* addend) STRATA_INLINE { tile.add(addend, to.addend.stride); });
  to.c.visit(to.left, [&](auto* c) STRATA_INLINE { tile.write(c, to.c.stride); });
}

// What is fetched during a tile: a slice of the next strip, and the tile's addend and result.
using Fetches = std::array<Upcoming, 3>;

// a: word (row, k) is at row * Stride + k * Step. b: [words, kTileColumns].
template <typename Format, int64_t Stride, int64_t Step>
HWY_NOINLINE void multiply_tile(const float* a, const float* b, int64_t words, const Fetches& fetches,
                                const TileResult& to) {
  const auto [slice, addend, result] = fetches;
  Tile<kTileRows, kTileVectors, Format> tile;
  for (int64_t line = 0; words >= kStepsPerPrefetch; words -= kStepsPerPrefetch, ++line) {
    STRATA_UNROLL
    for (int64_t step = 0; step < kStepsPerPrefetch; ++step, a += Step, b += kTileColumns) {
      if (step == 0) slice.prefetch(line);
      if (step == 3) addend.prefetch(line);
      if (step == 6) result.prefetch(line);
      tile.add_outer_product(a, Stride, b);
    }
  }
  for (; words > 0; --words, a += Step, b += kTileColumns) tile.add_outer_product(a, Stride, b);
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

template <typename Format>
int64_t stages_of(const Product& p) {
  return std::max<int64_t>(1, divide_up(p.depth(), kStageWords * Format::kPerWord));
}

LineOffsets lines_of_tile(const ConstTensor& matrix) {
  return {matrix.dtype, matrix.empty() ? 0 : kTileRows, kTileColumns, matrix.stride};
}

// Multiplies the strips that a queue gives it. c is at most kMostColumns wide, and the factors are of T.
// Between stages the sums lie in `partial`, which is fp32 and shaped as c.
template <typename Format, typename T>
class StripMultiplier {
 public:
  StripMultiplier(const Product& product, const Tensor& partial, ThreadMemory& memory)
      : p_(product),
        partial_(partial),
        memory_(memory),
        stages_(stages_of<Format>(p_)),
        stage_depth_(round_up(divide_up(p_.depth(), stages_), 16 * Format::kPerWord)),
        slice_rows_(round_up(divide_up(p_.a_transposed ? stage_depth_ : kStripRows,
                                       divide_up(p_.c.columns, kTileColumns) * kStripRows / kTileRows - 1),
                             p_.a_transposed ? Format::kPerWord : 1)),
        slice_lines_(p_.a.dtype, slice_rows_, p_.a_transposed ? kStripRows : stage_depth_, p_.a.stride),
        addend_lines_(lines_of_tile(p_.addend)),
        partial_lines_(lines_of_tile(partial_)),
        c_lines_(lines_of_tile(p_.c)) {}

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
    packer_ = {p_.a_transposed ? pack_panels<kTileRows, Format, T> : pack_rows<kStripStride, Format, T>, part,
               packing_, slice_rows_};
    return strip;
  }

  void pack_block(int64_t stage) {
    const ConstTensor part =
        part_of(p_.b, !p_.b_transposed, 0, p_.c.columns, stage * stage_depth_, depth_of(stage));
    const auto pack = p_.b_transposed ? pack_transposed_panels<kTileColumns, Format, T>
                                      : pack_panels<kTileColumns, Format, T>;
    pack(part, 0, part.rows, memory_.block);
  }

  // One row of tiles, `row` rows into the strip.
  void multiply_tiles(const Strip& strip, int64_t row) {
    const int64_t words = divide_up(depth_of(strip.stage), Format::kPerWord), top = strip.top + row;
    const bool first = strip.stage == 0, last = strip.stage == stages_ - 1;
    TileResult to = {.c = {last ? p_.c : partial_, top},
                     .bias = {first ? p_.bias : ConstTensor(), 0},
                     .addend = {first ? p_.addend : partial_, top},
                     .rows = std::min(kTileRows, strip.rows - row)};
    const auto multiply =
        p_.a_transposed ? multiply_tile<Format, 1, kTileRows> : multiply_tile<Format, kStripStride, 1>;
    const float* a = packed_ + row * (p_.a_transposed ? words : kStripStride);
    for (; to.left < p_.c.columns; to.left += kTileColumns) {
      to.columns = std::min(kTileColumns, p_.c.columns - to.left);
      const Upcoming result = {to.c.at(to.left), last ? &c_lines_ : &partial_lines_};
      const Upcoming addend = to.addend.start == nullptr
                                  ? result
                                  : Upcoming{to.addend.at(to.left), first ? &addend_lines_ : &partial_lines_};
      multiply(a, memory_.block + to.left * words, words,
               {{{packer_.next_slice(), &slice_lines_}, addend, result}}, to);
      packer_.pack_slice();
    }
  }

  Product p_;
  Tensor partial_;
  ThreadMemory& memory_;
  int64_t stages_, stage_depth_;
  int64_t slice_rows_;  // of the next strip, packed after each tile
  LineOffsets slice_lines_, addend_lines_, partial_lines_, c_lines_;
  float* packing_ = memory_.strips[0];
  float* packed_ = memory_.strips[1];
  Packer packer_;
};

Extent largest_task(const Product& p, bool sums_in_scratch) {
  // The block of b gets a little over half of the cache. Not every system tells its size.
  static const int64_t cache_bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
  const int64_t block_bytes = (cache_bytes > 0 ? cache_bytes : int64_t{1} << 19) * 9 / 16;
  const int64_t columns =
      std::clamp(block_bytes / (kStageWords * size_of(DType::f32)), kTileColumns, kMostColumns);
  return {sums_in_scratch ? kMostPartialSums / columns / kStripRows * kStripRows : p.c.rows, columns};
}

// A product cut into tasks, which are rectangles of c.
template <typename Format, typename T>
class SharedProduct {
 public:
  SharedProduct(const Product& product, const Workers& workers)
      : p_(product),
        workers_(workers),
        threads_(p_.c.elements() * p_.depth() < kSmallestShared ? 1 : workers.threads()),
        sums_in_scratch_(p_.c.dtype != DType::f32 && stages_of<Format>(p_) > 1),
        size_(choose_task_size({p_.c.rows, p_.c.columns}, {kStripRows, kTileColumns},
                               largest_task(p_, sums_in_scratch_), threads_)),
        across_(divide_up(p_.c.columns, size_.columns)) {}

  void run() const {
    for (int thread = 0; thread < workers_.threads(); ++thread) std::construct_at(&memory_of(thread).queue);
    const int64_t tasks = across_ * divide_up(p_.c.rows, size_.rows);

    // The tasks after the last are to help the threads that are still busy.
    workers_.for_each_task(tasks + threads_ - 1, [&](int64_t task, int thread) {
      if (task < tasks) return compute({.task = task, .owner = thread, .rows = part(task).c.rows}, thread);
      for (int other = 1; other < threads_; ++other) {
        StripQueue& busy = memory_of((thread + other) % threads_).queue;
        while (const std::optional<Assignment> stolen = busy.steal()) compute(*stolen, thread);
      }
    });
  }

 private:
  static constexpr int64_t kSmallestShared = int64_t{1} << 20;  // multiply-adds

  ThreadMemory& memory_of(int thread) const {
    return *reinterpret_cast<ThreadMemory*>(workers_.scratch<std::byte>() +
                                            thread * thread_bytes(p_.c.dtype));
  }

  Product part(int64_t task) const {
    const int64_t top = task / across_ * size_.rows, left = task % across_ * size_.columns;
    return part_of(p_, top, std::min(size_.rows, p_.c.rows - top), left,
                   std::min(size_.columns, p_.c.columns - left));
  }

  // Rows are stolen only once every task has begun, so the owner has no other use for its scratch sums.
  void compute(const Assignment& assignment, int thread) const {
    const Product p = part(assignment.task);
    auto* scratch = reinterpret_cast<std::byte*>(&memory_of(assignment.owner) + 1);
    const Tensor partial =
        sums_in_scratch_ ? Tensor::matrix(scratch, DType::f32, p.c.rows, p.c.columns) : p.c;
    ThreadMemory& memory = memory_of(thread);
    memory.queue.assign(assignment, stages_of<Format>(p));
    StripMultiplier<Format, T>(p, partial, memory).run(memory.queue);
  }

  const Product& p_;
  const Workers& workers_;
  int threads_;
  bool sums_in_scratch_;
  Extent size_;
  int64_t across_;
};

void multiply_packed(const Product& p, const Workers& workers) {
  if (p.c.empty()) return;
  with_format(p.a.dtype, workers.bf16_products(),
              [&]<typename Format, typename T>(Format, T) { SharedProduct<Format, T>(p, workers).run(); });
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
