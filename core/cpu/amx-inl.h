// AMX, which multiplies whole matrices of 16 x 16 words that lie in eight registers of its own. A word is two
// bf16 numbers, as in Pairs. Sums are fp32, and denormals count as zero.

#if defined(STRATA_CPU_AMX_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef STRATA_CPU_AMX_INL_H
#undef STRATA_CPU_AMX_INL_H
#else
#define STRATA_CPU_AMX_INL_H
#endif

#include "core/cpu/transpose-inl.h"

#if HWY_TARGET == HWY_AVX3
HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE::amx {

// The unit of work is a square of this many numbers each way: four registers of sums, or two of a factor.
constexpr int64_t kSide = 2 * kLanes;
constexpr int64_t kRegisterWords = kLanes * kLanes;
constexpr int64_t kSquareWords = 2 * kRegisterWords;
constexpr int64_t kSquareSums = kSide * kSide;

// The calling thread may use the registers until the end of the scope. Held for longer, they would slow its
// every context switch.
class Session {
 public:
  Session() {
    struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } static constexpr kShapes;
    asm volatile("ldtilecfg %0" : : "m"(kShapes));
  }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() { asm volatile("tilerelease"); }
};

// Strides are in words. What is streamed does not push the rest out of the first-level cache.
template <int Register, bool IsStreamed = false>
HWY_INLINE void load_register(const float* from, int64_t stride) {
  if constexpr (IsStreamed) {
    asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Register) : "memory");
  } else {
    asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Register) : "memory");
  }
}

template <int Register>
HWY_INLINE void store_register(float* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(to), "r"(stride), "i"(Register) : "memory");
}

template <int Sums, int A, int B>
HWY_INLINE void multiply_add() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(A), "i"(B));
}

// The square of sums is in registers 0 to 3. In memory it is [kSide, kSide].

HWY_INLINE void clear_sums() {
  asm volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
}

HWY_INLINE void load_sums(const float* from) {
  load_register<0>(from, kSide);
  load_register<1>(from + kLanes, kSide);
  load_register<2>(from + kLanes * kSide, kSide);
  load_register<3>(from + kLanes * kSide + kLanes, kSide);
}

HWY_INLINE void store_sums(float* to) {
  store_register<0>(to, kSide);
  store_register<1>(to + kLanes, kSide);
  store_register<2>(to + kLanes * kSide, kSide);
  store_register<3>(to + kLanes * kSide + kLanes, kSide);
}

enum class Streamed : uint8_t { left, right };

// sums += a b, which are packed squares. The one that will not be needed again soon is streamed.
template <Streamed Which>
HWY_INLINE void add_product(const float* a, const float* b) {
  load_register<4, Which == Streamed::left>(a, kLanes);
  load_register<6, Which == Streamed::right>(b, kLanes);
  multiply_add<0, 4, 6>();
  load_register<7, Which == Streamed::right>(b + kRegisterWords, kLanes);
  multiply_add<1, 4, 7>();
  load_register<5, Which == Streamed::left>(a + kRegisterWords, kLanes);
  multiply_add<2, 5, 6>();
  multiply_add<3, 5, 7>();
}

// The first `count` of kSide numbers, which may be none or all.
HWY_INLINE __mmask32 first_of_side(int64_t count) {
  return static_cast<__mmask32>((uint64_t{1} << std::clamp<int64_t>(count, 0, kSide)) - 1);
}

// The rows of a square of some matrix, one after another.
struct RowCursor {
  const std::byte* row = nullptr;  // null if there is no such matrix
  int64_t stride_bytes = 0;
  bool is_wide = false;  // fp32, and so two cache lines to a row

  RowCursor() = default;
  RowCursor(const ConstTensor& matrix, int64_t top, int64_t left)
      : stride_bytes(matrix.stride * size_of(matrix.dtype)), is_wide(matrix.dtype == DType::f32) {
    if (!matrix.empty()) row = matrix.data + top * stride_bytes + left * size_of(matrix.dtype);
  }

  HWY_INLINE void fetch_next() {
    if (row == nullptr) return;
    prefetch_far(row);
    if (is_wide) prefetch_far(row + kCacheLineBytes);
    row += stride_bytes;
  }

  HWY_INLINE void add_next(__mmask32 within, Vector (&sums)[2]) {
    if (row == nullptr) return;
    STRATA_UNROLL
    for (int64_t half = 0; half < 2; ++half) {
      const auto lanes = static_cast<__mmask16>(within >> (half * kLanes));
      if (is_wide) {
        sums[half] += Vector{_mm512_maskz_loadu_ps(lanes, row + half * 64)};
      } else {
        const __m512i bits =
            _mm512_maskz_cvtepu16_epi32(lanes, _mm256_maskz_loadu_epi16(lanes, row + half * 32));
        sums[half] += Vector{_mm512_castsi512_ps(_mm512_maskz_slli_epi32(lanes, bits, 16))};
      }
    }
    row += stride_bytes;
  }

  // Only for a cursor that was made from a writable tensor.
  HWY_INLINE void write_next(__mmask32 within, const Vector (&sums)[2]) {
    auto* to = const_cast<std::byte*>(row);
    if (is_wide) {
      _mm512_mask_storeu_ps(to, static_cast<__mmask16>(within), sums[0].raw);
      _mm512_mask_storeu_ps(to + 64, static_cast<__mmask16>(within >> kLanes), sums[1].raw);
    } else {
      _mm512_mask_storeu_epi16(to, within, _mm512_castps_si512(Pairs::join_along(sums).raw));
    }
    row += stride_bytes;
  }
};

// Makes words across two rows of kSide numbers, and writes them to one row of each register of a square.
HWY_INLINE void store_across(__m512i even, __m512i odd, float* to) {
  // Unpacking works within quarters of a vector, so each quarter first gets a piece of either half.
  const __m512i order = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7);
  even = _mm512_maskz_permutexvar_epi64(0xff, order, even);
  odd = _mm512_maskz_permutexvar_epi64(0xff, order, odd);
  _mm512_store_si512(to, _mm512_unpacklo_epi16(even, odd));
  _mm512_store_si512(to + kRegisterWords, _mm512_unpackhi_epi16(even, odd));
}

// Packs the first square of a bf16 matrix, with zeros for what it lacks, as two registers: [2, kLanes,
// kLanes]. The sum runs down the matrix if DepthIsRows. A left factor has it along a register's rows, a right
// one down. `picks` gathers the rows, as in Factor.
template <bool IsLeft, bool DepthIsRows>
HWY_NOINLINE void pack_square(const Bf16* from, int64_t stride, int64_t rows, int64_t columns, float* to,
                              const int32_t* picks = nullptr) {
  const __mmask32 within = first_of_side(columns);
  const auto row = [&](int64_t i) STRATA_INLINE {
    return i < rows ? _mm512_maskz_loadu_epi16(within, from + (picks != nullptr ? picks[i] : i) * stride)
                    : _mm512_setzero_si512();
  };
  if constexpr (DepthIsRows) {
    for (int64_t i = 0; i < kLanes; ++i) store_across(row(2 * i), row(2 * i + 1), to + i * kLanes);
  } else {
    for (int64_t i = 0; i < kSide; ++i) _mm512_store_si512(to + i * kLanes, row(i));
  }
  if constexpr (IsLeft == DepthIsRows) {
    for (float* half = to; half < to + kSquareWords; half += kRegisterWords) {
      Vector words[kLanes];
      STRATA_UNROLL
      for (int64_t i = 0; i < kLanes; ++i) words[i] = load(half + i * kLanes);
      transpose_square(words);
      STRATA_UNROLL
      for (int64_t i = 0; i < kLanes; ++i) store(words[i], half + i * kLanes);
    }
  }
}

}  // namespace strata::cpu::HWY_NAMESPACE::amx
HWY_AFTER_NAMESPACE();
#endif

#endif
