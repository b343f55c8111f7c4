// Vectors of fp32, loaded from and stored to fp32 or bf16.
//
// Highway compiles a kernel's file once for each instruction set, and picks one at run time. Headers named
// -inl.h are read again on each of those passes, so none has `#pragma once`. Those that a pass can reach
// twice have the unusual guard below.

#if defined(STRATA_CPU_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef STRATA_CPU_VECTORS_INL_H
#undef STRATA_CPU_VECTORS_INL_H
#else
#define STRATA_CPU_VECTORS_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstring>
#include <limits>

#include "core/tensor.h"

// Both keep vectors in registers: the first goes before a loop over an array of them, the second on a lambda.
#define STRATA_UNROLL _Pragma("GCC unroll 16")
#define STRATA_INLINE HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Bf16 = uint16_t;
using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;

constexpr Floats kFloats;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);
constexpr bool kHas32Registers = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE Vector broadcast(float value) {
  return hn::Set(kFloats, value);
}

HWY_INLINE Vector zeros() {
  return hn::Zero(kFloats);
}

HWY_INLINE float sum_of(Vector v) {
  return hn::GetLane(hn::SumOfLanes(kFloats, v));
}

// The first `count` lanes of v, and `rest` in the others.
HWY_INLINE Vector first_lanes(Vector v, int64_t count, Vector rest) {
  return count == kLanes ? v : hn::IfThenElse(hn::FirstN(kFloats, count), v, rest);
}

template <typename Tag>
HWY_INLINE hn::Vec<Tag> load_as(Tag tag, const float* from) {
  return hn::LoadU(tag, from);
}

template <typename Tag>
HWY_INLINE hn::Vec<Tag> load_as(Tag tag, const Bf16* from) {
  const auto bits = hn::PromoteTo(hn::RebindToUnsigned<Tag>(), hn::LoadU(hn::Rebind<Bf16, Tag>(), from));
  return hn::BitCast(tag, hn::ShiftLeft<16>(bits));
}

template <typename T>
HWY_INLINE Vector load(const T* from) {
  return load_as(kFloats, from);
}

HWY_INLINE void store(Vector v, float* to) {
  hn::StoreU(v, kFloats, to);
}

// Rounds as float_to_bf16 does. Highway's own conversion truncates.
HWY_INLINE void store(Vector v, Bf16* to) {
  const hn::RebindToUnsigned<Floats> words;
  const hn::Rebind<Bf16, Floats> halves;
  const auto bits = hn::BitCast(words, v);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(words, 1));
  const auto rounded = hn::ShiftRight<16>(bits + odd + hn::Set(words, 0x7fff));
  const auto result = hn::IfThenElse(hn::RebindMask(words, hn::IsNaN(v)), hn::Set(words, 0x7fff), rounded);
  hn::StoreU(hn::DemoteTo(halves, hn::BitCast(hn::RebindToSigned<Floats>(), result)), halves, to);
}

// These two touch only `count` elements. The lanes beyond load as zero.
template <typename T>
HWY_INLINE Vector load(const T* from, int64_t count) {
  if (count == kLanes) return load(from);
  T padded[kLanes] = {};
  std::memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

template <typename T>
HWY_INLINE void store(Vector v, T* to, int64_t count) {
  if (count == kLanes) return store(v, to);
  T padded[kLanes];
  store(v, padded);
  std::memcpy(to, padded, count * sizeof(T));
}

// Calls body(i, count) for each vector's worth of `size` elements. Only the last may be short.
template <typename Body>
HWY_INLINE void for_each_vector(int64_t size, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) body(i, kLanes);
  if (kLanes > 1 && i < size) body(i, (size - i) & (kLanes - 1));
}

template <typename From, typename To>
HWY_INLINE void convert(const From* from, To* to, int64_t size) {
  for_each_vector(size, [&](int64_t i, int64_t n) STRATA_INLINE { store(load(from + i, n), to + i, n); });
}

template <typename From, typename To>
HWY_INLINE void add_to(const From* from, To* to, int64_t size) {
  for_each_vector(size, [&](int64_t i, int64_t n)
                            STRATA_INLINE { store(load(to + i, n) + load(from + i, n), to + i, n); });
}

// Starts to fetch memory into the second-level cache. The address need not be valid.
HWY_INLINE void prefetch_far(const void* address) {
  __builtin_prefetch(address, 0, 2);
}

// For loops that stream through these arrays. The processor's own prefetcher stops at the end of each page.
template <typename... T>
HWY_INLINE void prefetch_next_page(const T*... positions) {
  (prefetch_far(reinterpret_cast<const std::byte*>(positions) + 4096), ...);
}

template <typename T, typename Byte>
HWY_INLINE auto* row_of(const TensorView<Byte>& matrix, int64_t row) {
  return matrix.template as<T>() + row * matrix.stride;
}

// Calls body with a value of the C++ type that holds `dtype`.
template <typename Body>
HWY_INLINE void with_type(DType dtype, const Body& body) {
  dtype == DType::bf16 ? body(Bf16{}) : body(float{});
}

#if HWY_TARGET == HWY_AVX3
// One instruction takes a number's fraction, and another multiplies by 2 to the power of its whole part.
// fit: the best polynomial for 2^fraction, from its highest term down.
template <size_t Terms>
HWY_INLINE Vector power_of_two(Vector power, const float (&fit)[Terms]) {
  constexpr __mmask16 kAll = 0xffff;
  const Vector fraction = {
      _mm512_maskz_reduce_ps(kAll, power.raw, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)};
  Vector series = broadcast(fit[0]);
  STRATA_UNROLL
  for (size_t i = 1; i < Terms; ++i) series = hn::MulAdd(series, fraction, broadcast(fit[i]));
  return {_mm512_maskz_scalef_ps(kAll, series.raw, power.raw)};
}
#endif

// e^x for x up to 88, within 2e-7 relative of its value at a neighbour of x. Results too small for a normal
// number may become zero.
HWY_INLINE Vector exponential(Vector x) {
#if HWY_TARGET == HWY_AVX3
  return power_of_two(x * broadcast(1.44269504F),
                      {0.0018671304F, 0.00901702978F, 0.0557999127F, 0.240164444F, 0.693151295F, 1.0F});
#else
  // x = n ln 2 + r. Adding `shifter` rounds to a whole number, and leaves n + 127 in the lowest bits.
  const Vector shifter = broadcast(0x1.8p23F + 127);
  const auto negligible = x < broadcast(-87.33F);
  x = hn::IfThenZeroElse(negligible, x);
  const Vector shifted = hn::MulAdd(x, broadcast(1.44269504F), shifter);
  const Vector n = shifted - shifter;
  const Vector r = hn::MulAdd(n, broadcast(2.12194440e-4F), hn::MulAdd(n, broadcast(-0.693359375F), x));

  Vector series = hn::MulAdd(broadcast(1.0F / 5040), r, broadcast(1.0F / 720));
  STRATA_UNROLL
  for (const float coefficient : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = hn::MulAdd(series, r, broadcast(coefficient));
  }
  const auto power = hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Floats>(), shifted));
  return hn::IfThenZeroElse(negligible, series * hn::BitCast(kFloats, power));
#endif
}

}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
