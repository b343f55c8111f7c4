// Multiplies strips with AMX, a square of c at a time. AMX is too fast for anything else to take turns with
// it, so between its steps the vector unit writes out the square before, and fetches what comes next.

#include <array>

#include "core/cpu/amx-inl.h"
#include "core/cpu/strips-inl.h"

#if HWY_TARGET == HWY_AVX3
HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE::amx {

static_assert(kStripRows == kSide);

// c = scale * sums + bias + addend, for one square.
struct SquareResult {
  RowCursor c, bias, addend;
  int64_t rows = 0;
  __mmask32 within = 0;
  float scale = 1;

  HWY_INLINE void write_next(const float* from) {
    Vector sums[2] = {load(from), load(from + kLanes)};
    if (scale != 1) {
      for (Vector& sum : sums) sum = sum * broadcast(scale);
    }
    bias.add_next(within, sums);
    addend.add_next(within, sums);
    c.write_next(within, sums);
  }
};

// Adds up `steps` packed squares of a and of b, and leaves the result in `sums`. Meanwhile it writes out what
// `sums` held as `finished`, and fetches `coming`.
inline HWY_NOINLINE void multiply_square(const float* a, const float* b, int64_t steps, float* sums,
                                         SquareResult finished, std::array<RowCursor, 3> coming) {
  const int64_t rows_per_step = divide_up(kSide, steps);
  int64_t row = 0;
  clear_sums();
  for (int64_t step = 0; step < steps; ++step, a += kSquareWords, b += kSquareWords) {
    add_product<Streamed::right>(a, b);
    for (const int64_t end = std::min(kSide, row + rows_per_step); row < end; ++row) {
      STRATA_UNROLL
      for (RowCursor& cursor : coming) cursor.fetch_next();
      if (row < finished.rows) finished.write_next(sums + row * kSide);
    }
  }
  store_sums(sums);
}

inline Factor square_at(const Factor& matrix, int64_t top, int64_t left) {
  return matrix.part({top, std::min(kSide, matrix.rows() - top)},
                     {left, std::min(kSide, matrix.columns() - left)});
}

class Strips {
 public:
  static constexpr int64_t kPerWord = 2, kColumnUnit = kSide;
  static constexpr bool kFetchesBlock = false;

  Strips(const Product& product, const Tensor& partial, ThreadMemory& memory)
      : p_(product), partial_(partial), memory_(memory), stages_(p_, kPerWord) {}

  void run(StripQueue& queue) {
    const Session session;
    int64_t packed_stage = -1;
    for (std::optional<Strip> next = start_packing(queue); next;) {
      const Strip strip = *next;
      pack_strip_until(steps_of(next_part_));
      std::swap(packing_, packed_);
      if (strip.stage != packed_stage) write_last_square();  // before the queue lets its rows be stolen
      next = start_packing(queue);
      if (strip.stage != packed_stage) pack_block(strip.stage);
      packed_stage = strip.stage;
      multiply_strip(strip);
    }
    write_last_square();
  }

 private:
  int64_t steps_of(const Factor& a) const {
    return divide_up(p_.a_transposed ? a.rows() : a.columns(), kSide);
  }

  std::optional<Strip> start_packing(StripQueue& queue) {
    const std::optional<Strip> strip = queue.next();
    next_part_ = strip ? stages_.strip_of_a(*strip) : Factor();
    packed_steps_ = 0;
    return strip;
  }

  Factor square_of_next_strip(int64_t step) const {
    return p_.a_transposed ? square_at(next_part_, step * kSide, 0) : square_at(next_part_, 0, step * kSide);
  }

  // What to fetch. A cursor cannot follow gathered rows, so those are fetched at once.
  RowCursor step_of_next_strip(int64_t step) const {
    if (step >= steps_of(next_part_)) return {};
    const Factor square = square_of_next_strip(step);
    if (square.picks == nullptr) return {square.stored, 0, 0};
    Fetcher(square, 1).fetch_share();
    return {};
  }

  void pack_strip_until(int64_t end) {
    for (end = std::min(end, steps_of(next_part_)); packed_steps_ < end; ++packed_steps_) {
      const auto [a, picks] = square_of_next_strip(packed_steps_);
      float* to = packing_ + packed_steps_ * kSquareWords;
      p_.a_transposed ? pack_square<true, true>(a.as<Bf16>(), a.stride, a.rows, a.columns, to, picks)
                      : pack_square<true, false>(a.as<Bf16>(), a.stride, a.rows, a.columns, to, picks);
    }
  }

  // block: [squares along c, steps, kSquareWords]
  void pack_block(int64_t stage) {
    const Factor b = stages_.block_of_b(stage);
    const int64_t steps = divide_up(stages_.depth_of(stage), kSide);
    const int64_t across = divide_up(b.columns(), kSide), lines = divide_up(2 * b.columns(), kCacheLineBytes);
    const bool is_quantized = !p_.quantized_b.empty();
    ExpandedTile<Bf16, kSide> tile;
    for (int64_t top = 0; top < b.rows(); top += kSide) {
      const Range rows = {top, std::min(kSide, b.rows() - top)};
      const Factor band =
          is_quantized ? stages_.expand_rows_of_b(stage, rows, tile) : b.part(rows, {0, b.columns()});
      int64_t fetched = 0, line = 0;
      for (int64_t i = 0; i < across; ++i) {
        for (int64_t n = 0; n < kSide && !is_quantized; ++n) {
          prefetch_far(b.row<Bf16>(std::min(top + kSide + fetched, b.rows() - 1)) + line * kSide);
          if (++line == lines) line = 0, ++fetched;
        }
        const int64_t square = p_.b_transposed ? top / kSide * steps + i : i * steps + top / kSide;
        const auto pack = p_.b_transposed ? pack_square<false, false> : pack_square<false, true>;
        const auto [from, picks] = square_at(band, 0, i * kSide);
        pack(from.as<Bf16>(), from.stride, from.rows, from.columns, memory_.block + square * kSquareWords,
             picks);
      }
    }
  }

  void multiply_strip(const Strip& strip) {
    const bool first = strip.stage == 0, last = strip.stage == stages_.count() - 1;
    const int64_t steps = divide_up(stages_.depth_of(strip.stage), kSide);
    const int64_t squares = divide_up(p_.c.columns, kSide), share = divide_up(steps_of(next_part_), squares);
    ConstTensor bias = first ? p_.bias : ConstTensor();
    bias.stride = 0;
    for (int64_t i = 0; i < squares; ++i) {
      const int64_t left = i * kSide;
      const SquareResult result = {.c = {last ? p_.c : partial_, strip.top, left},
                                   .bias = {bias, 0, left},
                                   .addend = {first ? p_.addend : partial_, strip.top, left},
                                   .rows = strip.rows,
                                   .within = first_of_side(p_.c.columns - left),
                                   .scale = p_.scale};
      const RowCursor addend = result.addend.row == result.c.row ? RowCursor() : result.addend;
      multiply_square(packed_, memory_.block + i * steps * kSquareWords, steps, sums_, finished_,
                      {result.c, addend, step_of_next_strip(i * share)});
      finished_ = result;
      for (int64_t step = i * share + 1; step < (i + 1) * share; ++step) {
        RowCursor more = step_of_next_strip(step);
        for (int64_t row = 0; row < kSide; ++row) more.fetch_next();
      }
      pack_strip_until(i * share);
    }
  }

  void write_last_square() {
    for (int64_t row = 0; row < finished_.rows; ++row) finished_.write_next(sums_ + row * kSide);
    finished_ = {};
  }

  Product p_;
  Tensor partial_;
  ThreadMemory& memory_;
  Stages stages_;
  float* packing_ = memory_.strips[0];
  float* packed_ = memory_.strips[1];
  Factor next_part_;  // of a, for the strip being packed
  int64_t packed_steps_ = 0;
  SquareResult finished_;  // what `sums_` holds
  HWY_ALIGN float sums_[kSquareSums];
};

}  // namespace strata::cpu::HWY_NAMESPACE::amx
HWY_AFTER_NAMESPACE();
#endif
