// Multiplies strips in vector registers, a tile of c at a time. While it multiplies it fetches and packs the
// next strip, so it seldom waits for memory.

#include <array>

#include "core/cpu/packing-inl.h"
#include "core/cpu/strips-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {

constexpr int64_t kTileRows = kHas32Registers ? 8 : 4;
constexpr int64_t kTileVectors = 3;
constexpr int64_t kTileColumns = kTileVectors * kLanes;
constexpr int64_t kTilesDown = kStripRows / kTileRows;  // in a strip
constexpr int64_t kStepsPerPrefetch = kStageWords / LineOffsets::kCount;

// A strip goes down its columns of tiles, which needs only one panel of b in the second-level cache, and
// fetches the next meanwhile. Going along its rows would need the whole block there, and is slower: by an
// eighth with AVX2, and by 1 to 5% with AVX-512. Each tile fetches this much in kStepsPerPrefetch steps.
constexpr int64_t kPanelShare = kStepsPerPrefetch * kTileColumns / kTilesDown;
constexpr int64_t kLineWords = kCacheLineBytes / sizeof(float);

// A tile with fewer words ends before its part of c could come from memory, so c is fetched a strip ahead.
constexpr int64_t kShallowWords = 256;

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

// c = scale * the tile's sums + bias + addend
struct TileResult {
  TileRow<std::byte> c;
  TileRow<const std::byte> bias, addend;  // optional
  int64_t rows = 0, left = 0, columns = 0;
  float scale = 1;
};

inline HWY_NOINLINE void write_edge_tile(float* sums, const TileResult& to) {
  for (int64_t row = 0; row < to.rows; ++row, sums += kTileColumns) {
    to.bias.visit(to.left, [&](auto* bias) HWY_ATTR { add_to(bias, sums, to.columns); });
    to.addend.visit(
        to.left, [&](auto* addend) HWY_ATTR { add_to(addend + row * to.addend.stride, sums, to.columns); });
    to.c.visit(to.left, [&](auto* c) HWY_ATTR { convert(sums, c + row * to.c.stride, to.columns); });
  }
}

template <int Vectors, typename Format>
HWY_INLINE void write_tile(Tile<kTileRows, Vectors, Format>& tile, const TileResult& to) {
  if (to.scale != 1)
    tile.for_each([&](Vector& sum, int64_t, int64_t) STRATA_INLINE { sum = sum * broadcast(to.scale); });
  if (to.rows < kTileRows || to.columns < Vectors * kLanes) {
    HWY_ALIGN float sums[kTileRows * kTileColumns];
    tile.write(sums, kTileColumns);
    write_edge_tile(sums, to);
    return;
  }
  to.bias.visit(to.left, [&](auto* bias) STRATA_INLINE { tile.add(bias, 0); });
  to.addend.visit(to.left, [&](auto* addend) STRATA_INLINE { tile.add(addend, to.addend.stride); });
  to.c.visit(to.left, [&](auto* c) STRATA_INLINE { tile.write(c, to.c.stride); });
}

// What is fetched during a tile.
struct Fetches {
  Upcoming slice;  // of the next strip
  Upcoming addend, result;
  const float* panel;  // the tile's share of the next panel of b
};

// a: word (row, k) is at row * Stride + k * Step. b: [words, kTileColumns].
template <typename Format, int64_t Stride, int64_t Step, int Vectors>
HWY_NOINLINE void multiply_tile(const float* a, const float* b, int64_t words, const Fetches& fetches,
                                const TileResult& to) {
  const auto [slice, addend, result, panel] = fetches;
  Tile<kTileRows, Vectors, Format> tile;
  for (int64_t line = 0; words >= kStepsPerPrefetch; words -= kStepsPerPrefetch, ++line) {
    STRATA_UNROLL
    for (int64_t step = 0; step < kStepsPerPrefetch; ++step, a += Step, b += kTileColumns) {
      if (step == 0) slice.prefetch(line);
      if (step == 3) addend.prefetch(line);
      if (step < kPanelShare / kLineWords) prefetch_far(panel + line * kPanelShare + step * kLineWords);
      if (step == 6) result.prefetch(line);
      tile.add_outer_product(a, Stride, b);
    }
  }
  for (; words > 0; --words, a += Step, b += kTileColumns) tile.add_outer_product(a, Stride, b);
  write_tile(tile, to);
}

// By a tile's vectors, less one. A narrow product, such as a LoRA adapter's, is nothing but last tiles.
template <typename Format, int64_t Stride, int64_t Step>
constexpr std::array kTileMultipliers = {multiply_tile<Format, Stride, Step, 1>,
                                         multiply_tile<Format, Stride, Step, 2>,
                                         multiply_tile<Format, Stride, Step, kTileVectors>};

inline LineOffsets lines_of_block(const ConstTensor& matrix, int64_t rows, int64_t columns) {
  return LineOffsets(matrix.slice_rows(0, rows).slice_columns(0, columns));
}

inline LineOffsets lines_of_tile(const ConstTensor& matrix) {
  return lines_of_block(matrix, matrix.empty() ? 0 : kTileRows, kTileColumns);
}

// The factors are of T.
template <typename Format, typename T>
class VectorStrips {
 public:
  static constexpr int64_t kPerWord = Format::kPerWord, kColumnUnit = kTileColumns;
  static constexpr bool kFetchesBlock = true;

  VectorStrips(const Product& product, const Tensor& partial, ThreadMemory& memory)
      : p_(product),
        partial_(partial),
        memory_(memory),
        stages_(p_, kPerWord),
        slice_rows_(round_up(divide_up(p_.a_transposed ? stages_.depth() : kStripRows,
                                       divide_up(p_.c.columns, kTileColumns) * kTilesDown - 1),
                             p_.a_transposed ? Format::kPerWord : 1)),
        slice_lines_(
            lines_of_block(p_.a.stored, slice_rows_, p_.a_transposed ? kStripRows : stages_.depth())),
        addend_lines_(lines_of_tile(p_.addend)),
        partial_lines_(lines_of_tile(partial_)),
        c_lines_(lines_of_tile(p_.c)),
        run_lines_(lines_of_block({}, 1, LineOffsets::kCount * kLineWords)) {}

  void run(StripQueue& queue) {
    int64_t packed_stage = -1;
    for (std::optional<Strip> next = start_packing(queue); next;) {
      const Strip strip = *next;
      packer_.finish();
      std::swap(packing_, packed_);
      next = start_packing(queue);
      if (strip.stage != packed_stage) pack_block(strip.stage);
      packed_stage = strip.stage;
      p_.is_cold ? multiply_strip<true>(strip) : multiply_strip<false>(strip);
    }
  }

 private:
  std::optional<Strip> start_packing(StripQueue& queue) {
    const std::optional<Strip> strip = queue.next();
    if (!strip) return strip;
    const Factor part = stages_.strip_of_a(*strip);
    packer_ = {p_.a_transposed ? pack_panels<kTileRows, Format, T> : pack_rows<kStripStride, Format, T>, part,
               packing_, slice_rows_};
    return strip;
  }

  // A tile without an addend has time to fetch this much of the product's `upcoming`.
  HWY_INLINE Upcoming next_upcoming(int64_t words, const Upcoming& otherwise) {
    if (p_.upcoming.empty()) return otherwise;
    const std::byte* start = p_.upcoming.data();
    p_.upcoming =
        p_.upcoming.subspan(std::min(std::ssize(p_.upcoming), words / kStepsPerPrefetch * kCacheLineBytes));
    return {start, &run_lines_};
  }

  void pack_block(int64_t stage) {
    if (!p_.quantized_b.empty()) return pack_quantized_block(stage);
    const Factor part = stages_.block_of_b(stage);
    const auto pack = p_.b_transposed ? pack_transposed_panels<kTileColumns, Format, T>
                                      : pack_panels<kTileColumns, Format, T>;
    pack(part, 0, part.rows(), memory_.block);
  }

  HWY_NOINLINE void pack_quantized_block(int64_t stage) {
    const int64_t rows = stages_.block_of_b(stage).rows(),
                  words = divide_up(stages_.depth_of(stage), kPerWord);
    ExpandedTile<T, kLanes> tile;
    for (int64_t top = 0; top < rows; top += kLanes) {
      const Factor part = stages_.expand_rows_of_b(stage, {top, std::min(kLanes, rows - top)}, tile);
      if (p_.b_transposed) {
        const int64_t column = top % kTileColumns;
        transpose<Format>(part.row<T>(0), part.stored.stride, part.rows(), part.columns(),
                          memory_.block + (top - column) * words + column, kTileColumns);
      } else {
        pack_into_panels<kTileColumns, Format, T>(
            part, 0, part.rows(), memory_.block + top / kPerWord * kTileColumns, words * kTileColumns);
      }
    }
  }

  template <bool IsCold>
  void multiply_strip(const Strip& strip) {
    const int64_t words = divide_up(stages_.depth_of(strip.stage), Format::kPerWord);
    const int64_t down = divide_up(strip.rows, kTileRows), width = p_.c.columns;
    const bool first = strip.stage == 0, last = strip.stage == stages_.count() - 1;
    const auto& multipliers =
        p_.a_transposed ? kTileMultipliers<Format, 1, kTileRows> : kTileMultipliers<Format, kStripStride, 1>;
    std::array<TileResult, kTilesDown> results;
    for (int64_t i = 0; i < down; ++i) {
      const int64_t top = strip.top + i * kTileRows;
      results[i] = {.c = {last ? p_.c : partial_, top},
                    .bias = {first ? p_.bias : ConstTensor(), 0},
                    .addend = {first ? p_.addend : partial_, top},
                    .rows = std::min(kTileRows, strip.rows - i * kTileRows),
                    .scale = p_.scale};
    }

    const Range below = overlap({strip.top + kStripRows, kStripRows}, {0, p_.c.rows});
    Fetcher next_sums;
    if (IsCold && words < kShallowWords && !below.empty()) {
      next_sums = {(last ? p_.c : partial_).slice_rows(below.first, below.count),
                   down * divide_up(width, kTileColumns)};
    }

    // The tile in the i-th row of tiles that starts at column `left`.
    const auto multiply = [&](int64_t i, int64_t left) STRATA_INLINE {
      TileResult& to = results[i];
      to.left = left;
      to.columns = std::min(kTileColumns, width - left);
      const Upcoming result = {to.c.at(left), last ? &c_lines_ : &partial_lines_};
      const Upcoming addend = to.addend.start == nullptr
                                  ? (IsCold ? next_upcoming(words, result) : result)
                                  : Upcoming{to.addend.at(left), first ? &addend_lines_ : &partial_lines_};
      const int64_t next = left + kTileColumns < width ? left + kTileColumns : 0;
      if (IsCold && p_.a.picks != nullptr) slice_lines_.find(packer_.next_slice());
      const Fetches fetches = {{packer_.next_slice_origin(), &slice_lines_},
                               addend,
                               result,
                               memory_.block + next * words + i * words * kTileColumns / kTilesDown};
      const float* a = packed_ + i * kTileRows * (p_.a_transposed ? words : kStripStride);
      multipliers[(to.columns - 1) / kLanes](a, memory_.block + left * words, words, fetches, to);
      packer_.pack_slice();
      if (IsCold) next_sums.fetch_share();
    };
    for (int64_t left = 0; left < width; left += kTileColumns)
      for (int64_t i = 0; i < down; ++i) multiply(i, left);
  }

  Product p_;
  Tensor partial_;
  ThreadMemory& memory_;
  Stages stages_;
  int64_t slice_rows_;  // of the next strip, packed after each tile
  LineOffsets slice_lines_, addend_lines_, partial_lines_, c_lines_, run_lines_;
  float* packing_ = memory_.strips[0];
  float* packed_ = memory_.strips[1];
  Packer packer_;
};

}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
