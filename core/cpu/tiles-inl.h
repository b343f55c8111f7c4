// The inner step of every matrix product, and the formats in which it takes its factors.
//
// A format packs kPerWord consecutive terms of a sum into a 32-bit word, which is stored as a float. In a
// row-major factor those terms lie either "along" a row, or "across" consecutive rows.

#include "core/cpu/vectors-inl.h"
#include "core/cpu/workers.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {

// A word is one fp32 number.
struct Singles {
  static constexpr int64_t kPerWord = 1;

  // From `count` elements, at most kLanes * kPerWord. Terms beyond them are zero.
  template <typename T>
  static HWY_INLINE Vector load_along(const T* from, int64_t count) {
    return load(from, count);
  }

  // From `count` columns, at most kLanes, of the first kPerWord of `rows`. Terms beyond them are zero.
  template <typename T>
  static HWY_INLINE Vector load_across(const T* from, int64_t /*stride*/, int64_t /*rows*/, int64_t count) {
    return load(from, count);
  }

  // Each takes kPerWord vectors of numbers: consecutive ones of a row, or one from each row.
  static HWY_INLINE Vector join_along(const Vector* numbers) { return numbers[0]; }
  static HWY_INLINE Vector join_across(const Vector* numbers) { return numbers[0]; }

  // sum += a * b. Left to choose among x86's three forms of this, GCC moves sums between registers and spills
  // them, which slows a product by several percent.
  static HWY_INLINE void multiply_add(Vector a, Vector b, Vector& sum) {
#if HWY_COMPILER_GCC_ACTUAL && (HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2)
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
#else
    sum = hn::MulAdd(a, b, sum);
#endif
  }

  template <typename T>
  static HWY_INLINE void write(Vector sum, T* to) {
    store(sum, to);
  }
};

#if HWY_TARGET == HWY_AVX3
// A word is two bf16 numbers, which AVX-512 BF16 multiplies and adds in fp32 with one instruction.
// Highway 1.0 has no target for that extension, so its instructions are written out. They treat denormals as
// zero.
struct Pairs {
  static constexpr int64_t kPerWord = 2;

  static HWY_INLINE Vector load_along(const Bf16* from, int64_t count) {
    if (count == 2 * kLanes) return {_mm512_loadu_ps(from)};
    return {_mm512_castsi512_ps(_mm512_maskz_loadu_epi16((1U << count) - 1, from))};
  }

  static HWY_INLINE Vector load_across(const Bf16* from, int64_t stride, int64_t rows, int64_t count) {
    const hn::RebindToUnsigned<Floats> words;
    const Vector first = hn::BitCast(kFloats, hn::ShiftRight<16>(hn::BitCast(words, load(from, count))));
    return rows > 1 ? hn::Or(first, load(from + stride, count)) : first;
  }

  static HWY_INLINE Vector join_along(const Vector* numbers) {
    Vector words;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(words.raw) : "v"(numbers[0].raw), "v"(numbers[1].raw));
    return words;
  }

  static HWY_INLINE Vector join_across(const Vector* numbers) {
    HWY_ALIGN static constexpr uint16_t kOrder[] = {0,  16, 1,  17, 2,  18, 3,  19, 4,  20, 5,
                                                    21, 6,  22, 7,  23, 8,  24, 9,  25, 10, 26,
                                                    11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    const __m512i along = _mm512_castps_si512(join_along(numbers).raw);
    return {_mm512_castsi512_ps(_mm512_permutexvar_epi16(_mm512_load_si512(kOrder), along))};
  }

  static HWY_INLINE void multiply_add(Vector a, Vector b, Vector& sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  }

  static HWY_INLINE void write(Vector sum, float* to) { store(sum, to); }

  static HWY_INLINE void write(Vector sum, Bf16* to) {
    __m256i rounded;
    asm("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(sum.raw));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), rounded);
  }
};
#endif

// Calls body with the format in which to multiply factors of `dtype`, and a value of their C++ type.
template <typename Body>
HWY_INLINE auto with_format(DType dtype, [[maybe_unused]] Bf16Products products, const Body& body) {
  if (dtype == DType::f32) return body(Singles{}, float{});
#if HWY_TARGET == HWY_AVX3
  if (products == Bf16Products::paired) return body(Pairs{}, Bf16{});
#endif
  return body(Singles{}, Bf16{});
}

// Writes the words along `size` elements, and zeros to the end of the last vector.
template <typename Format, typename T>
HWY_INLINE void copy_along(const T* from, int64_t size, float* to) {
  constexpr int64_t kElements = kLanes * Format::kPerWord;
  for (; size >= kElements; size -= kElements, from += kElements, to += kLanes)
    store(Format::load_along(from, kElements), to);
  if (size > 0) store(Format::load_along(from, size % kElements), to);
}

// A block of a matrix product that lives in registers. It starts at zero.
template <int Rows, int Vectors, typename Format = Singles>
struct Tile {
  Vector sums[Rows][Vectors];

  template <typename Body>
  HWY_INLINE void for_each(const Body& body) {
    STRATA_UNROLL
    for (int row = 0; row < Rows; ++row) {
      STRATA_UNROLL
      for (int v = 0; v < Vectors; ++v) body(sums[row][v], row, v * kLanes);
    }
  }

  HWY_INLINE Tile() {
    for_each([](Vector& sum, int64_t, int64_t) STRATA_INLINE { sum = zeros(); });
  }

  // Calls body(sum, its place in the matrix).
  template <typename T, typename Body>
  HWY_INLINE void for_each_in(T* matrix, int64_t stride, const Body& body) {
    for_each([&](Vector& sum, int64_t i, int64_t j) STRATA_INLINE {
      if (i > 0 && j == 0) {
        matrix += stride;
        asm("" : "+r"(matrix));  // or GCC works out every address first, and spills them
      }
      body(sum, matrix + j);
    });
  }

  template <typename T>
  HWY_INLINE void add(const T* terms, int64_t stride) {
    for_each_in(terms, stride, [](Vector& sum, const T* term) STRATA_INLINE { sum = sum + load(term); });
  }

  template <typename T>
  HWY_INLINE void write(T* to, int64_t stride) {
    for_each_in(to, stride, [](Vector& sum, T* place) STRATA_INLINE { Format::write(sum, place); });
  }

  // sums[row][column] += a[row * a_stride] * b[column], where a and b hold words
  HWY_INLINE void add_outer_product(const float* a, int64_t a_stride, const float* b) {
    Vector right[Vectors];
    STRATA_UNROLL
    for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * kLanes);
    STRATA_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Vector left = broadcast(a[row * a_stride]);
      STRATA_UNROLL
      for (int v = 0; v < Vectors; ++v) Format::multiply_add(left, right[v], sums[row][v]);
    }
  }
};

}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
