// Transposes a matrix through registers, a square at a time.

#if defined(STRATA_CPU_TRANSPOSE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef STRATA_CPU_TRANSPOSE_INL_H
#undef STRATA_CPU_TRANSPOSE_INL_H
#else
#define STRATA_CPU_TRANSPOSE_INL_H
#endif

#include <bit>

#include "core/cpu/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {

// Seen as one array, each round rotates the bits of an element's index by one place.
HWY_INLINE void transpose_square([[maybe_unused]] Vector (&rows)[kLanes]) {
#if HWY_TARGET != HWY_SCALAR
  STRATA_UNROLL
  for (int round = 0; round < std::countr_zero(uint64_t{kLanes}); ++round) {
    Vector dealt[kLanes];
    STRATA_UNROLL
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      dealt[i] = hn::ConcatEven(kFloats, rows[2 * i + 1], rows[2 * i]);
      dealt[i + kLanes / 2] = hn::ConcatOdd(kFloats, rows[2 * i + 1], rows[2 * i]);
    }
    STRATA_UNROLL
    for (int64_t i = 0; i < kLanes; ++i) rows[i] = dealt[i];
  }
#endif
}

template <typename Format, typename T>
HWY_NOINLINE void transpose_edge(const T* from, int64_t from_stride, int64_t rows, int64_t columns, float* to,
                                 int64_t to_stride) {
  Vector square[kLanes];
  for (int64_t i = 0; i < kLanes; ++i)
    square[i] = i < rows ? Format::load_along(from + i * from_stride, columns) : zeros();
  transpose_square(square);
  for (int64_t i = 0; i < divide_up(columns, Format::kPerWord); ++i)
    store(square[i], to + i * to_stride, rows);
}

// to[i][row] = word i along from[row]
template <typename Format, typename T>
HWY_NOINLINE void transpose(const T* from, int64_t from_stride, int64_t rows, int64_t columns, float* to,
                            int64_t to_stride) {
  constexpr int64_t kColumns = kLanes * Format::kPerWord;
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t column = 0; column < columns; column += kColumns) {
      const T* in = from + row * from_stride + column;
      float* out = to + column / Format::kPerWord * to_stride + row;
      if (row + kLanes > rows || column + kColumns > columns) {
        transpose_edge<Format>(in, from_stride, std::min(kLanes, rows - row),
                               std::min(kColumns, columns - column), out, to_stride);
        continue;
      }
      Vector square[kLanes];
      STRATA_UNROLL
      for (int64_t i = 0; i < kLanes; ++i, in += from_stride) {
        square[i] = Format::load_along(in, kColumns);
        prefetch_far(in + kLanes * from_stride);
      }
      transpose_square(square);
      STRATA_UNROLL
      for (int64_t i = 0; i < kLanes; ++i, out += to_stride) store(square[i], out);
    }
  }
}

}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
