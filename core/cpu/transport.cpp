// Compressed messages. The compiler turns the int8 loops into vector code, once for each instruction set.

#include "core/cpu/kernels.h"
#include "core/message_format.h"
#include "core/stochastic_rounding.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/transport.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kTile = 1024;  // elements whose sums stay in the first-level cache

// Calls body(first, count, sums) for each tile, with sums = x + the rows of `terms`.
template <typename Body>
void for_each_sum(const ConstTensor& x, const ConstTensor& terms, int64_t elements, const Workers& workers,
                  const Body& body) {
  workers.for_each_range(divide_up(elements, kTile), kTile, [&](int64_t tile, int64_t end) HWY_ATTR {
    HWY_ALIGN float sums[kTile];
    for (; tile < end; ++tile) {
      const int64_t first = tile * kTile, count = std::min(kTile, elements - first);
      std::fill_n(sums, kTile, 0.0F);
      if (!x.empty()) add_to(x.as<float>() + first, sums, count);
      for (int64_t row = 0; row < terms.rows; ++row) add_to(row_of<float>(terms, row) + first, sums, count);
      body(first, count, sums);
    }
  });
}

void encode_int8(const float* values, int64_t count, uint32_t seed, uint32_t first_index, int8_t* codes,
                 uint8_t* scales) {
  HWY_ALIGN int32_t exponents[kTile];
  for (int64_t first = 0; first < count; first += kMessageBlock) {
    int32_t largest = 0;
    for (int64_t i = 0; i < kMessageBlock; ++i)
      largest = std::max(largest, finite_magnitude(values[first + i]));
    const int32_t exponent = scale_exponent(largest);
    scales[first / kMessageBlock] = static_cast<uint8_t>(exponent);
    std::fill_n(exponents + first, kMessageBlock, exponent);
  }
#pragma omp simd
  for (int i = 0; i < static_cast<int>(count); ++i)
    codes[i] = static_cast<int8_t>(code_of(values[i], exponents[i], rounding_bits(seed, first_index + i)));
}

void add_int8(const int8_t* codes, const uint8_t* scales, int64_t count, float* sums) {
  HWY_ALIGN int32_t exponents[kTile];
  for (int64_t first = 0; first < count; first += kMessageBlock)
    std::fill_n(exponents + first, kMessageBlock, int32_t{scales[first / kMessageBlock]});
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) sums[i] += value_of(codes[i], exponents[i]);
}

void compress(const ops::Compress& op, const Workers& workers) {
  const int64_t elements = op.x.columns;
  for_each_sum(op.x, op.terms, elements, workers, [&](int64_t first, int64_t count, float* sums) HWY_ATTR {
    if (op.format == Transport::bf16) return convert(sums, op.message.as<Bf16>() + first, count);
    encode_int8(sums, count, op.seed, static_cast<uint32_t>(op.first_element + first),
                op.message.as<int8_t>() + first, op.message.as<uint8_t>() + elements + first / kMessageBlock);
  });
}

void sum_compressed(const ops::SumCompressed& op, const Workers& workers) {
  const int64_t elements = op.y.columns;
  for_each_sum(op.x, op.terms, elements, workers, [&](int64_t first, int64_t count, float* sums) HWY_ATTR {
    for (int64_t row = 0; row < op.messages.rows; ++row) {
      const ConstTensor message = op.messages.slice_rows(row, 1);
      if (op.format == Transport::bf16) {
        add_to(message.as<Bf16>() + first, sums, count);
      } else {
        add_int8(message.as<int8_t>() + first, message.as<uint8_t>() + elements + first / kMessageBlock,
                 count, sums);
      }
    }
    std::copy_n(sums, count, op.y.as<float>() + first);
  });
}

}  // namespace
}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strata::cpu {

STRATA_DISPATCH_KERNEL(Compress, compress);
STRATA_DISPATCH_KERNEL(SumCompressed, sum_compressed);

}  // namespace strata::cpu
#endif
