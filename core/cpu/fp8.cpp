// FP8 on a CPU has a GPU's rounding, and none of its speed. An element times its inverse scale is exact in
// bf16, so a product widens its factors and is then any other.

#include <algorithm>
#include <array>
#include <bit>

#include "core/cpu/kernels.h"
#include "core/cpu/product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/fp8.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kTile = 64;  // rows and columns that are cast together

void row_maxima(const ops::RowMaxima& op, const Workers& workers) {
  workers.for_each_row(op.x, [&](int64_t row) HWY_ATTR {
    const Bf16* x = row_of<Bf16>(op.x, row);
    Vector most = zeros();
    for_each_vector(op.x.columns, [&](int64_t i, int64_t n) STRATA_INLINE {
      const Vector magnitude = hn::Abs(load(x + i, n));
      most = hn::Max(most, hn::IfThenElseZero(hn::IsFinite(magnitude), magnitude));
    });
    op.maxima.as<float>()[row] = hn::GetLane(hn::MaxOfLanes(kFloats, most));
  });
}

template <DType kTo>
HWY_INLINE void encode(Vector x, Vector scale, uint8_t* codes) {
  constexpr int kDigits = kTo == DType::e4m3 ? 3 : 2, kBias = kTo == DType::e4m3 ? 7 : 15;
  constexpr int kDropped = 23 - kDigits;
  const hn::RebindToSigned<Floats> words;
  const auto word = [&](int32_t value) STRATA_INLINE { return hn::Set(words, value); };

  const Vector magnitude = hn::Min(hn::Abs(x) * scale, broadcast(largest_fp8(kTo)));
  const auto bits = hn::BitCast(words, magnitude);
  const auto odd = hn::And(hn::ShiftRight<kDropped>(bits), word(1));
  const auto normal =
      hn::ShiftRight<kDropped>(bits + odd + word((1 << (kDropped - 1)) - 1)) - word((127 - kBias) << kDigits);
  // The last bit of this number is worth the least subnormal, so the addition rounds to a count of those.
  const auto counter = word((127 + 1 - kBias + kDropped) << 23);
  const auto subnormal = hn::BitCast(words, magnitude + hn::BitCast(kFloats, counter)) - counter;

  auto code = hn::IfThenElse(bits < word((127 + 1 - kBias) << 23), subnormal, normal);
  code = hn::Or(code, hn::And(hn::ShiftRight<24>(hn::BitCast(words, x)), word(0x80)));
  code = hn::IfThenElse(hn::RebindMask(words, hn::IsFinite(x)), code, word(0x7f));
  const hn::Rebind<uint8_t, Floats> bytes;
  hn::StoreU(hn::DemoteTo(bytes, code), bytes, codes);
}

template <DType kTo>
void cast_tile(const ops::Fp8Cast& op, float scale, int64_t top, int64_t left) {
  const int64_t rows = std::min(kTile, op.x.rows - top), columns = std::min(kTile, op.x.columns - left);
  uint8_t codes[kTile][kTile];
  for (int64_t row = 0; row < rows; ++row) {
    const Bf16* x = row_of<Bf16>(op.x, top + row) + left;
    for (int64_t i = 0; i < columns; i += kLanes)
      encode<kTo>(top + row < op.real_rows ? load(x + i) : zeros(), broadcast(scale), codes[row] + i);
    if (!op.y.empty()) std::memcpy(row_of<uint8_t>(op.y, top + row) + left, codes[row], columns);
  }
  if (op.transposed.empty()) return;
  for (int64_t column = 0; column < columns; ++column) {
    uint8_t* to = row_of<uint8_t>(op.transposed, left + column) + top;
    for (int64_t first = 0; first < rows; first += kFp8Multiple) {
      STRATA_UNROLL
      for (int64_t row = first; row < first + kFp8Multiple; ++row) to[row] = codes[row][column];
    }
  }
}

void fp8_cast(const ops::Fp8Cast& op, const Workers& workers) {
  float& inverse_scale = *op.inverse_scale.as<float>();
  if (!op.maxima.empty()) {
    float most = kLeastFp8Maximum;
    for (const float each : std::span(op.maxima.as<float>(), op.real_rows)) most = std::max(most, each);
    inverse_scale = 1 / std::bit_cast<float>(std::bit_cast<uint32_t>(largest_fp8(op.to) / most) >> 23 << 23);
  }
  if (op.y.empty() && op.transposed.empty()) return;
  const auto cast = op.to == DType::e4m3 ? cast_tile<DType::e4m3> : cast_tile<DType::e5m2>;
  const int64_t across = divide_up(op.x.columns, kTile);
  workers.for_each_range(divide_up(op.x.rows, kTile) * across, kTile * kTile,
                         [&](int64_t first, int64_t end) {
                           for (int64_t tile = first; tile < end; ++tile)
                             cast(op, 1 / inverse_scale, tile / across * kTile, tile % across * kTile);
                         });
}

}  // namespace
}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strata::cpu {
namespace {

int64_t widened_bytes(const ConstTensor& factor) {
  return round_up(factor.elements() * size_of(DType::bf16), kCacheLineBytes);
}

ConstTensor widen(const ConstTensor& factor, const ConstTensor& inverse_scale, std::byte* room,
                  const Workers& workers) {
  std::array<uint16_t, 256> values;
  for (size_t code = 0; code < values.size(); ++code)
    values[code] = float_to_bf16(decode_fp8(code, factor.dtype) * *inverse_scale.as<float>());
  const Tensor wide = Tensor::matrix(room, DType::bf16, factor.rows, factor.columns);
  workers.for_each_row(factor, [&](int64_t row) {
    const uint8_t* codes = factor.slice_rows(row, 1).as<uint8_t>();
    uint16_t* to = wide.slice_rows(row, 1).as<uint16_t>();
    for (int64_t first = 0; first < factor.columns; first += kFp8Multiple) {
      STRATA_UNROLL
      for (int64_t i = first; i < first + kFp8Multiple; ++i) to[i] = values[codes[i]];
    }
  });
  return wide;
}

}  // namespace

STRATA_DISPATCH_KERNEL(RowMaxima, row_maxima);
STRATA_DISPATCH_KERNEL(Fp8Cast, fp8_cast);

void run(const ops::Fp8Product& op, const Workers& workers) {
  std::byte* room = workers.scratch<std::byte>() +
                    round_up(product_scratch_bytes(op.y.dtype, workers.threads()), kCacheLineBytes);
  multiply({.a = widen(op.a, op.a_inverse_scale, room, workers),
            .b = widen(op.b, op.b_inverse_scale, room + widened_bytes(op.a), workers),
            .b_transposed = true,
            .bias = op.bias,
            .addend = op.addend,
            .c = op.y},
           workers);
}

int64_t scratch_bytes(const ops::Fp8Product& op, int threads) {
  return round_up(product_scratch_bytes(op.y.dtype, threads), kCacheLineBytes) + widened_bytes(op.a) +
         widened_bytes(op.b);
}

void run(const ops::SumColumns& op, const Workers& workers) {
  sum_columns(op.x, op.sums, op.accumulate, workers);
}

}  // namespace strata::cpu
#endif
