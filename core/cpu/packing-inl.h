// Copies blocks of a product's factors into the order in which its inner loop reads them, as words.

#include "core/cpu/product.h"
#include "core/cpu/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {

// Where the first kCount cache lines of a block of some shape lie, in bytes from its start. If it has fewer,
// the last is repeated.
struct LineOffsets {
  static constexpr int64_t kCount = 48;
  int64_t offsets[kCount];

  explicit LineOffsets(const Factor& block) { find(block); }

  HWY_INLINE void find(const Factor& block) {
    const int64_t element_bytes = size_of(block.stored.dtype),
                  stride_bytes = block.stored.stride * element_bytes;
    const int64_t row_lines = divide_up(block.columns() * element_bytes, kCacheLineBytes),
                  rows = block.rows();
    int64_t count = 0;
    for (int64_t row = 0; row < rows && count < kCount; ++row) {
      const int64_t start = block.stored_row(row) * stride_bytes, lines = std::min(row_lines, kCount - count);
      for (int64_t line = 0; line < lines; ++line) offsets[count++] = start + line * kCacheLineBytes;
    }
    const int64_t last = count > 0 ? offsets[count - 1] : 0;
    std::fill(offsets + count, offsets + kCount, last);
  }
};

// A block that is about to be needed. Its lines are fetched one by one, since a burst would stall the core.
struct Upcoming {
  const void* start;
  const LineOffsets* lines;

  // The address may lie past the block's matrix, which is harmless in a prefetch.
  HWY_INLINE void prefetch(int64_t line) const {
    __builtin_prefetch(static_cast<const std::byte*>(start) + lines->offsets[line]);
  }
};

// `upper` is optional.
template <int64_t Half, typename V>
HWY_INLINE void store_halves(V v, float* lower, float* upper) {
  static_assert(2 * Half == kLanes);
  const hn::Half<hn::DFromV<V>> half;
  hn::StoreU(hn::LowerHalf(half, v), half, lower);
  if (upper != nullptr) hn::StoreU(UpperHalf(half, v), half, upper);
}

// Each of these packs the rows [first, end) of `block`. What a ragged last panel lacks is arbitrary, and
// only reaches sums that are thrown away.

// to: [rows, Stride], the words along each row
template <int64_t Stride, typename Format, typename T>
void pack_rows(const Factor& block, int64_t first, int64_t end, float* to) {
  for (int64_t row = first; row < end; ++row)
    copy_along<Format>(block.row<T>(row), block.columns(), to + row * Stride);
}

// to: [columns / Width, panel_size], and a panel is [words across the rows, Width]. `first` starts a word.
template <int64_t Width, typename Format, typename T>
void pack_into_panels(const Factor& factor, int64_t first, int64_t end, float* to, int64_t panel_size) {
  const Factor block = factor;  // or each store would make the compiler read it again
  const int64_t columns = block.columns(), last = block.rows() - 1;
  for (int64_t row = first; row < end; row += Format::kPerWord) {
    const T* in = block.row<T>(row);
    const int64_t stride =
        block.picks == nullptr ? block.stored.stride : block.row<T>(std::min(row + 1, last)) - in;
    [[maybe_unused]] const T* coming[Format::kPerWord];
    for (int64_t i = 0; i < Format::kPerWord; ++i) coming[i] = block.row<T>(std::min(row + 8 + i, last));
    float* out = to + row / Format::kPerWord * Width;
    for_each_vector(columns, [&](int64_t i, int64_t n) STRATA_INLINE {
      const Vector words = Format::load_across(in + i, stride, end - row, n);
      if constexpr (Width < kLanes) {
        store_halves<Width>(words, out, n > Width ? out + panel_size : nullptr);
        out += 2 * panel_size;
      } else {
        for (const T* ahead : coming) prefetch_far(ahead + i);
        store(words, out + i % Width);
        if ((i + kLanes) % Width == 0) out += panel_size;
      }
    });
  }
}

// The same, into panels that just hold the block.
template <int64_t Width, typename Format, typename T>
void pack_panels(const Factor& block, int64_t first, int64_t end, float* to) {
  pack_into_panels<Width, Format, T>(block, first, end, to,
                                     divide_up(block.rows(), Format::kPerWord) * Width);
}

// to: [rows / Width, words along a row, Width]
template <int64_t Width, typename Format, typename T>
void pack_transposed_panels(const Factor& block, int64_t first, int64_t end, float* to) {
  for (int64_t row = first; row < end; row += Width) {
    transpose<Format>(block.row<T>(row), block.stored.stride, std::min(Width, end - row), block.columns(),
                      to + row * divide_up(block.columns(), Format::kPerWord), Width);
  }
}

// Packs a block a slice at a time, so that each slice can be fetched during the arithmetic before it.
class Packer {
 public:
  using Function = void (*)(const Factor& block, int64_t first, int64_t end, float* to);

  Packer() = default;
  Packer(Function pack, const Factor& block, float* to, int64_t slice_rows)
      : pack_(pack),
        block_(block),
        to_(to),
        slice_rows_(slice_rows),
        origin_step_(block.picks != nullptr ? 0 : block.stored.stride * size_of(block.stored.dtype)) {}

  HWY_INLINE Factor next_slice() const {
    return block_.part({fetched_, std::min(slice_rows_, block_.rows() - fetched_)}, {0, block_.columns()});
  }

  // From where the offsets of its lines count.
  const std::byte* next_slice_origin() const { return block_.stored.data + fetched_ * origin_step_; }

  // Call this once next_slice() has been asked for. It is still on its way, so this packs the one before.
  void pack_slice() {
    pack_until(fetched_);
    fetched_ = std::min(fetched_ + slice_rows_, block_.rows());
  }

  void finish() { pack_until(fetched_ = block_.rows()); }

 private:
  void pack_until(int64_t end) {
    if (done_ < end) pack_(block_, done_, end, to_);
    done_ = end;
  }

  Function pack_ = nullptr;
  Factor block_;
  float* to_ = nullptr;
  int64_t slice_rows_ = 0;
  int64_t origin_step_ = 0;         // bytes for each row
  int64_t fetched_ = 0, done_ = 0;  // rows
};

}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
