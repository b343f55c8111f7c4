// The small matrices of the delta rule, and their products. Rows come in multiples of kRowStep and columns in
// multiples of kColumnStep, padded with zeros, so no loop here has a ragged end.

#include "core/cpu/task_memory-inl.h"
#include "core/cpu/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE::delta {

constexpr int64_t kRowStep = 16, kColumnStep = 32;
constexpr int kWideTile = kHas32Registers ? 4 : 2;  // vectors

// A cache line after each row keeps a column out of a few sets of the cache.
constexpr int64_t stride_for(int64_t columns) {
  return columns + kCacheLineBytes / static_cast<int64_t>(sizeof(float));
}

// A matrix of fp32 numbers in scratch.
struct Block {
  Block(int64_t most_rows, int64_t size, ScratchDealer& deal)
      : columns(round_up(size, kColumnStep)), stride(stride_for(columns)) {
    deal({&data}, round_up(most_rows, kColumnStep) * stride);
  }

  float* operator[](int64_t row) const { return data + row * stride; }

  void clear(int64_t rows) const { std::fill_n(data, rows * stride, 0.0F); }

  // Fills `rows` rows, with zeros beyond `from`.
  HWY_NOINLINE void read(const ConstTensor& from, int64_t rows) const {
    with_type(from.dtype, [&]<typename T>(T) HWY_ATTR {
      for (int64_t row = 0; row < from.rows; ++row) {
        convert(row_of<T>(from, row), (*this)[row], from.columns);
        std::fill((*this)[row] + from.columns, (*this)[row] + columns, 0.0F);
      }
    });
    std::fill((*this)[from.rows], (*this)[rows], 0.0F);
  }

  // The format has the fastest way to round.
  template <typename Format>
  HWY_NOINLINE void write(const Tensor& to) const {
    with_type(to.dtype, [&]<typename T>(T) HWY_ATTR {
      for (int64_t row = 0; row < to.rows; ++row) {
        const float* in = (*this)[row];
        T* out = row_of<T>(to, row);
        for_each_vector(to.columns, [&](int64_t i, int64_t n) STRATA_INLINE {
          n == kLanes ? Format::write(load(in + i), out + i) : store(load(in + i), out + i, n);
        });
      }
    });
  }

  float* data = nullptr;
  int64_t columns, stride;
};

HWY_INLINE void scale_row(float* row, int64_t columns, float factor) {
  for (int64_t i = 0; i < columns; i += kLanes) store(load(row + i) * broadcast(factor), row + i);
}

inline void scale_rows(const Block& x, int64_t rows, const float* factors, float sign = 1) {
  for (int64_t row = 0; row < rows; ++row) scale_row(x[row], x.columns, sign * factors[row]);
}

// Of two rows of words. `size` is a whole number of vectors.
template <typename Format = Singles>
HWY_INLINE Vector multiply_rows(const float* a, const float* b, int64_t size) {
  Vector sum = zeros();
  for (int64_t i = 0; i < size; i += kLanes) Format::multiply_add(load(a + i), load(b + i), sum);
  return sum;
}

HWY_INLINE float dot_rows(const Block& a, const Block& b, int64_t row) {
  return sum_of(multiply_rows(a[row], b[row], a.columns));
}

// The left factor of a product, whose word (row, k) is at row * stride + k * step.
struct Left {
  const float* words;
  int64_t stride, step;
};

// The right factor, whose word (k, column) is at k * stride + column.
struct Right {
  const float* words;
  int64_t stride;

  Left transposed() const { return {words, 1, stride}; }
};

// A Block that can be a factor. Each form is valid until the numbers change, or it is made again.
template <typename Format>
class Factor : public Block {
 public:
  static constexpr int64_t kPerWord = Format::kPerWord;

  Factor(int64_t most_rows, int64_t size, ScratchDealer& deal)
      : Block(most_rows, size, deal), turned_stride_(stride_for(round_up(most_rows, kColumnStep))) {
    deal({&turned_}, turned_floats());
    if (kPerWord == 1) return;
    deal({&along_}, round_up(most_rows, kColumnStep) * stride_for(columns / kPerWord));
    deal({&across_}, round_up(most_rows, kColumnStep) / kPerWord * stride);
  }

  HWY_NOINLINE Left left(int64_t rows) const {
    if (kPerWord == 1) return {data, stride, 1};
    const int64_t words = columns / kPerWord;
    for (int64_t row = 0; row < rows; ++row) {
      const float* from = (*this)[row];
      float* to = along_ + row * stride_for(words);
      for (int64_t i = 0; i < words; i += kLanes) store(words_along(from + i * kPerWord), to + i);
    }
    return {along_, stride_for(words), 1};
  }

  HWY_NOINLINE Right right(int64_t rows) const {
    if (kPerWord == 1) return {data, stride};
    const int64_t end = columns, step = stride;
    for (int64_t word = 0; word < rows / kPerWord; ++word) {
      const float* from = (*this)[word * kPerWord];
      float* to = across_ + word * step;
      for (int64_t i = 0; i < end; i += kLanes) {
        const Vector numbers[] = {load(from + i), load(from + (kPerWord - 1) * step + i)};
        store(Format::join_across(numbers), to + i);
      }
    }
    return {across_, stride};
  }

  // The transpose as a right factor, in turned_floats() of other memory or in its own.
  HWY_NOINLINE Right turned(int64_t rows, float* to) const {
    const int64_t from_step = stride, to_step = turned_stride_;
    for (int64_t row = 0; row < rows; row += kLanes) {
      for (int64_t word = 0; word < columns / kPerWord; word += kLanes) {
        const float* in = (*this)[row] + word * kPerWord;
        float* out = to + word * to_step + row;
        Vector square[kLanes];
        STRATA_UNROLL
        for (int64_t i = 0; i < kLanes; ++i, in += from_step) square[i] = words_along(in);
        transpose_square(square);
        STRATA_UNROLL
        for (int64_t i = 0; i < kLanes; ++i, out += to_step) store(square[i], out);
      }
    }
    return turned_at(to);
  }
  Right turned(int64_t rows) const { return turned(rows, turned_); }
  Right turned_at(const float* memory) const { return {memory, turned_stride_}; }
  int64_t turned_floats() const { return columns / kPerWord * turned_stride_; }

 private:
  static HWY_INLINE Vector words_along(const float* from) {
    const Vector numbers[] = {load(from), load(from + (kPerWord - 1) * kLanes)};
    return Format::join_along(numbers);
  }

  int64_t turned_stride_;
  float *along_ = nullptr, *across_ = nullptr, *turned_ = nullptr;
};

// What multiplies row r of a product's result before the product is added: factors[r * step]. Without
// factors, the result is overwritten.
struct Kept {
  const float* factors = nullptr;
  int64_t step = 0;
};
constexpr float kOne = 1;
constexpr Kept kAdded = {&kOne};

struct Sizes {
  int64_t rows, depth, columns;
};

template <typename Format, int Rows, int Vectors>
HWY_NOINLINE void multiply_strip(Left a, Right b, float* c, int64_t stride, Sizes sizes, Kept kept,
                                 Lookahead& lookahead) {
  for (int64_t top = 0; top < sizes.rows; top += Rows, c += Rows * stride) {
    lookahead.advance();
    Tile<Rows, Vectors, Format> tile;
    const float *left = a.words + top * a.stride, *right = b.words;
    for (int64_t k = sizes.depth / Format::kPerWord; k > 0; --k, left += a.step, right += b.stride)
      tile.add_outer_product(left, a.stride, right);
    if (kept.factors != nullptr) {
      tile.for_each([&](Vector& sum, int64_t row, int64_t j) STRATA_INLINE {
        sum = hn::MulAdd(broadcast(kept.factors[(top + row) * kept.step]), load(c + row * stride + j), sum);
      });
    }
    tile.write(c, stride);
  }
}

// c = kept * c + a b. The columns may also be a multiple of kRowStep.
template <typename Format>
HWY_NOINLINE void multiply(Left a, Right b, const Block& c, Sizes sizes, Kept kept, Lookahead& lookahead) {
  int64_t j = 0;
  for (; j + kWideTile * kLanes <= sizes.columns; j += kWideTile * kLanes)
    multiply_strip<Format, 4, kWideTile>(a, {b.words + j, b.stride}, c.data + j, c.stride, sizes, kept,
                                         lookahead);
  if constexpr (kWideTile * kLanes > kRowStep) {
    for (; j + 2 * kLanes <= sizes.columns; j += 2 * kLanes)
      multiply_strip<Format, 8, 2>(a, {b.words + j, b.stride}, c.data + j, c.stride, sizes, kept, lookahead);
    if (j < sizes.columns)
      multiply_strip<Format, 8, 1>(a, {b.words + j, b.stride}, c.data + j, c.stride, sizes, kept, lookahead);
  }
}

template <int Vectors>
HWY_NOINLINE void substitute_strip(Left lower, float* x, int64_t stride, int64_t rows) {
  constexpr int kRows = 4;
  for (int64_t top = 0; top < rows; top += kRows) {
    const float* factors = lower.words + top * lower.stride;
    Tile<kRows, Vectors> tile;
    for (int64_t s = 0; s < top; ++s, factors += lower.step)
      tile.add_outer_product(factors, lower.stride, x + s * stride);
    tile.add(x + top * stride, stride);
    tile.for_each([&](Vector& sum, int64_t row, int64_t j) STRATA_INLINE {
      STRATA_UNROLL
      for (int64_t s = 0; s < kRows - 1; ++s) {
        if (s >= row) continue;
        sum = hn::MulAdd(broadcast(factors[row * lower.stride + s * lower.step]), tile.sums[s][j / kLanes],
                         sum);
      }
    });
    tile.write(x + top * stride, stride);
  }
}

// Solves x = (its first value) + lower x in fp32, where only what lies below the diagonal of `lower` is read.
// Transposed, that is the same with both indices counted from the end.
inline void substitute(const Block& lower, bool transposed, const Block& x, int64_t rows) {
  const Left factors =
      transposed ? Left{lower[rows - 1] + rows - 1, -1, -lower.stride} : Left{lower.data, lower.stride, 1};
  float* first = x[transposed ? rows - 1 : 0];
  const int64_t stride = transposed ? -x.stride : x.stride;
  int64_t j = 0;
  for (; j + kWideTile * kLanes <= x.columns; j += kWideTile * kLanes)
    substitute_strip<kWideTile>(factors, first + j, stride, rows);
  if (j < x.columns) substitute_strip<2>(factors, first + j, stride, rows);
}

}  // namespace strata::cpu::HWY_NAMESPACE::delta
HWY_AFTER_NAMESPACE();
