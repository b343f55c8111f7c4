// What the ways of multiplying strips have in common. Each is a class with:
//
//   kPerWord, the terms of a sum that it packs into 32 bits
//   kColumnUnit, of which a task should be a whole number wide
//   kFetchesBlock, if it fetches b ahead of its use, so that a block need not fit the second-level cache
//   a constructor from the product, its partial sums and the thread's memory. c is at most kMostColumns wide.
//     Between stages the sums lie in `partial`, which is fp32 and shaped as c
//   run(queue), which multiplies the strips that the queue gives it

#if defined(STRATA_CPU_STRIPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef STRATA_CPU_STRIPS_INL_H
#undef STRATA_CPU_STRIPS_INL_H
#else
#define STRATA_CPU_STRIPS_INL_H
#endif

#include "core/cpu/product.h"
#include "core/cpu/product_schedule.h"
#include "core/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {

constexpr int64_t kStageWords = 384;
constexpr int64_t kMostColumns = 768;
constexpr int64_t kStripStride = kStageWords + 16;  // keeps a tile's rows in different cache sets

struct ThreadMemory {
  StripQueue queue;
  float block[kStageWords * kMostColumns];
  float strips[2][kStripRows * kStripStride];
};

// Holds a few rows of a quantized block in the first-level cache, between their expansion and their packing.
template <typename T, int64_t Rows>
struct ExpandedTile {
  static constexpr int64_t kStride = std::max(2 * kStageWords, kMostColumns) + kTileMargin;
  alignas(kCacheLineBytes) T weights[Rows * kStride];
};

// The part of a factor at [first, first + count) along its own side of c, and [k, k + depth) along the sum.
inline Factor factor_part(const Factor& factor, bool depth_is_rows, int64_t first, int64_t count, int64_t k,
                          int64_t depth) {
  return depth_is_rows ? factor.part({k, depth}, {first, count}) : factor.part({first, count}, {k, depth});
}

// Fetches a matrix into the second-level cache, in equal shares.
class Fetcher {
 public:
  Fetcher() = default;
  Fetcher(const Factor& matrix, int64_t shares)
      : matrix_(matrix),
        element_bytes_(size_of(matrix.stored.dtype)),
        row_lines_(divide_up(matrix.columns() * element_bytes_, kCacheLineBytes)),
        share_lines_(divide_up(matrix.rows() * row_lines_, shares)) {}

  HWY_INLINE void fetch_share() {
    for (int64_t left = share_lines_; left > 0 && row_ < matrix_.rows();) {
      const std::byte* start =
          matrix_.stored.data + matrix_.stored_row(row_) * matrix_.stored.stride * element_bytes_;
      const int64_t end = std::min(row_lines_, line_ + left);
      for (int64_t line = line_; line < end; ++line) prefetch_far(start + line * kCacheLineBytes);
      left -= end - line_;
      line_ = end == row_lines_ ? 0 : end;
      if (line_ == 0) ++row_;
    }
  }

 private:
  Factor matrix_;
  int64_t element_bytes_ = 0, row_lines_ = 0, share_lines_ = 0;
  int64_t row_ = 0, line_ = 0;
};

// A product's depth, cut into stages of about the same size, which are whole vectors of words.
class Stages {
 public:
  Stages(const Product& product, int64_t per_word)
      : p_(product),
        count_(std::max<int64_t>(1, divide_up(p_.depth(), kStageWords * per_word))),
        depth_(round_up(divide_up(p_.depth(), count_), 16 * per_word)) {}

  int64_t count() const { return count_; }
  int64_t depth() const { return depth_; }
  int64_t depth_of(int64_t stage) const { return std::min(depth_, p_.depth() - stage * depth_); }

  Factor strip_of_a(const Strip& strip) const {
    return factor_part(p_.a, p_.a_transposed, strip.top, strip.rows, strip.stage * depth_,
                       depth_of(strip.stage));
  }

  Factor block_of_b(int64_t stage) const {
    return factor_part(p_.b, !p_.b_transposed, 0, p_.c.columns, stage * depth_, depth_of(stage));
  }

  // Some rows of that block, if b is quantized.
  template <typename T, int64_t Rows>
  Factor expand_rows_of_b(int64_t stage, Range rows, ExpandedTile<T, Rows>& tile) const {
    const int64_t k = stage * depth_;
    return dequantize(
        p_.b_transposed ? p_.quantized_b.moved(rows.first, k) : p_.quantized_b.moved(k + rows.first, 0),
        p_.b_transposed ? depth_of(stage) : p_.c.columns,
        Tensor::matrix(reinterpret_cast<std::byte*>(tile.weights), p_.b.stored.dtype, rows.count,
                       tile.kStride));
  }

 private:
  const Product& p_;
  int64_t count_, depth_;
};

}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
