// With 4 bits, the 16 weights that a scale allows are computed and rounded once, and the codes look them up.

#include "core/cpu/dequantize.h"

#include <bit>

#include "core/cpu/denormal_scope.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/dequantize.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strata::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kLevels = 16;
constexpr int64_t kStepColumns = 16;  // the vector code takes rows and runs that are whole steps
constexpr int64_t kRowsAhead = 16;    // of the row whose codes are fetched

using Words = hn::RebindToUnsigned<Floats>;
constexpr Words kWords;

// The upper half of each word is v in bf16. A NaN stays one if the lower half of its own bits is zero.
HWY_INLINE hn::Vec<Words> rounded_words(Vector v) {
  const auto bits = hn::BitCast(kWords, v);
  return bits + hn::And(hn::ShiftRight<16>(bits), hn::Set(kWords, 1)) + hn::Set(kWords, 0x7fff);
}

// Adding `shifter` pushes out the bits that f16 lacks. Highway's own conversion truncates on some targets.
HWY_INLINE Vector rounded_to_f16(Vector v) {
  const Vector size = hn::Abs(v), power = hn::And(v, broadcast(kInfinity));
  const Vector shifter = hn::Max(power, broadcast(0x1p-14F)) * broadcast(0x1p13F);
  return hn::CopySign(
      hn::IfThenElse(size >= broadcast(65520.0F), broadcast(kInfinity), (size + shifter) - shifter), v);
}

HWY_INLINE void store_weights(Vector v, DType decoded_as, float* to) {
  if (decoded_as == DType::f16) v = rounded_to_f16(v);
  if (decoded_as == DType::bf16)
    v = hn::BitCast(kFloats, hn::And(rounded_words(v), hn::Set(kWords, 0xffff0000U)));
  store(v, to);
}

HWY_INLINE void store_weights(Vector v, DType decoded_as, Bf16* to) {
  const hn::Rebind<Bf16, Floats> halves;
  if (decoded_as == DType::f16) v = rounded_to_f16(v);
  hn::StoreU(hn::TruncateTo(halves, hn::ShiftRight<16>(rounded_words(v))), halves, to);
}

// to[i] = table[code i]. Each byte of a weight has a table of its own, which one shuffle reads.
template <typename T>
HWY_INLINE void look_up(const T* table, const uint8_t* codes, int64_t count, T* to) {
#if HWY_TARGET == HWY_AVX3
  if constexpr (std::is_same_v<T, Bf16>) {
    // With the table in both halves, an index's fifth bit does not matter.
    const __m512i twice =
        _mm512_maskz_broadcast_i64x4(0xff, _mm256_load_si256(reinterpret_cast<const __m256i*>(table)));
    for (; count >= 2 * kLanes; count -= 2 * kLanes, codes += kLanes, to += 2 * kLanes) {
      const auto pairs = hn::PromoteTo(kWords, hn::LoadU(hn::Full128<uint8_t>(), codes));
      _mm512_storeu_si512(to, _mm512_permutexvar_epi16(hn::Or(pairs, hn::ShiftLeft<12>(pairs)).raw, twice));
    }
    if (count == 0) return;
  }
#endif
#if HWY_TARGET == HWY_SCALAR
  for (int64_t i = 0; i < count; ++i) to[i] = table[(codes[i / 2] >> (4 * (i % 2))) & 15];
#else
  const hn::Full128<uint8_t> bytes;
  const hn::Full128<uint16_t> halves;
  hn::Vec<decltype(bytes)> planes[sizeof(T)];
  const auto* entries = reinterpret_cast<const uint8_t*>(table);
  if constexpr (sizeof(T) == 2) {
    hn::LoadInterleaved2(bytes, entries, planes[0], planes[1]);
  } else {
    hn::LoadInterleaved4(bytes, entries, planes[0], planes[1], planes[2], planes[3]);
  }
  for (; count > 0; count -= kStepColumns, codes += kStepColumns / 2, to += kStepColumns) {
    const auto pairs = hn::PromoteTo(halves, hn::LoadU(hn::Full64<uint8_t>(), codes));
    const auto indices =
        hn::BitCast(bytes, hn::And(hn::Or(pairs, hn::ShiftLeft<4>(pairs)), hn::Set(halves, 0x0f0f)));
    const auto byte = [&](int i) STRATA_INLINE { return hn::TableLookupBytes(planes[i], indices); };
    if constexpr (sizeof(T) == 2) {
      hn::StoreInterleaved2(byte(0), byte(1), bytes, reinterpret_cast<uint8_t*>(to));
    } else {
      hn::StoreInterleaved4(byte(0), byte(1), byte(2), byte(3), bytes, reinterpret_cast<uint8_t*>(to));
    }
  }
#endif
}

// Moved into the bits of an f16, which has one more for the exponent, E4M3 is 256 times too small.
HWY_INLINE Vector fp8_levels(const uint8_t* codes) {
  const hn::Rebind<int16_t, Floats> halves;
  const auto wide =
      hn::PromoteTo(halves, hn::LoadU(hn::Rebind<int8_t, Floats>(), reinterpret_cast<const int8_t*>(codes)));
  const auto bits = hn::And(hn::ShiftLeft<7>(wide), hn::Set(halves, static_cast<int16_t>(0xbf80)));
  const Vector levels =
      hn::PromoteTo(kFloats, hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), bits)) * broadcast(256);
  return hn::IfThenElse(hn::Abs(levels) > broadcast(448), broadcast(NAN), levels);
}

// The scales of one row, as scale_in gives them.
template <Quantization Format>
struct RowScales {
  const uint8_t* stored;
  const float *map, *nested;
  int64_t last_nested;
  int64_t origin;  // of the row, in the whole matrix
  float offset;

  HWY_INLINE float at(int64_t index, int64_t first_column) const {
    if constexpr (Format == Quantization::mxfp4) {
      return std::bit_cast<float>(std::max(uint32_t{stored[index]} << 23, uint32_t{1} << 22));
    } else if constexpr (Format == Quantization::nf4) {
      const auto block = static_cast<int64_t>(static_cast<uint64_t>(origin + first_column) / kNestedWeights);
      return map[stored[index]] * nested[std::min(block, last_nested)] + offset;
    } else {
      return reinterpret_cast<const float*>(stored)[index];
    }
  }
};

template <Quantization Format, typename T>
void expand_steps(const RecordLayout& layout, const std::byte* record, int64_t top, int64_t left,
                  const Tensor& tile) {
  constexpr bool kIsFp8 = Format == Quantization::fp8;
  constexpr int64_t kPerByte = kIsFp8 ? 1 : 2;
  const float* levels = (Format == Quantization::mxfp4 ? kMxfp4Levels : kNf4Levels).data();
  RecordHeader header;
  std::memcpy(&header, record, sizeof header);
  const DType decoded_as = header.decoded_as;

  const int64_t run = layout.run, first_index = left / run, end = left + tile.columns;
  const int64_t code_stride = layout.code_bytes_in_row(), scale_bytes = layout.scale_bytes(),
                scale_stride = layout.scales_in_row() * scale_bytes;
  const auto* bytes = reinterpret_cast<const uint8_t*>(record);
  const uint8_t* codes = bytes + layout.codes_offset() + top * code_stride;
  RowScales<Format> scales = {bytes + layout.scales_offset() + top * scale_stride,
                              reinterpret_cast<const float*>(record + layout.map_offset()),
                              reinterpret_cast<const float*>(record + layout.nested_offset()),
                              layout.nested_scales - 1,
                              header.origin + top * header.stride,
                              header.offset};

  for (int64_t row = 0; row < tile.rows; ++row) {
    prefetch_far(scales.stored + kRowsAhead * scale_stride + first_index * scale_bytes);
    prefetch_far(codes + kRowsAhead * code_stride + (end - 1) / kPerByte);
    T* to = row_of<T>(tile, row);
    for (int64_t index = first_index, start = index * run, column = left; column < end;
         ++index, start += run) {
      const Vector scale = broadcast(scales.at(index, start));
      const int64_t count = std::min(end, start + run) - column;
      const uint8_t* from = codes + static_cast<uint64_t>(column) / kPerByte;
      prefetch_far(from + kRowsAhead * code_stride);
      if constexpr (kIsFp8) {
        prefetch_far(from + kRowsAhead * code_stride + kCacheLineBytes);
        for (int64_t i = 0; i < count; i += kLanes)
          store_weights(fp8_levels(from + i) * scale, decoded_as, to + i);
      } else {
        HWY_ALIGN T table[kLevels];
        STRATA_UNROLL
        for (int64_t i = 0; i < kLevels; i += kLanes)
          store_weights(load(levels + i) * scale, decoded_as, table + i);
        look_up(table, from, count, to);
      }
      column += count;
      to += count;
    }
    codes += code_stride;
    scales.stored += scale_stride;
    scales.origin += header.stride;
  }
}

// For odd shapes.
void expand_slowly(const RecordLayout& layout, const std::byte* record, int64_t top, int64_t left,
                   const Tensor& tile) {
  std::array<float, 256> values;
  for (int64_t row = 0; row < tile.rows; ++row) {
    for (int64_t column = 0; column < tile.columns; column += std::ssize(values)) {
      const int64_t count = std::min(std::ssize(values), tile.columns - column);
      decode_row(layout, record, top + row, left + column, std::span(values).first(count));
      encode_floats(values.data(), tile.dtype, count,
                    tile.slice_rows(row, 1).slice_columns(column, count).data);
    }
  }
}

// Fills `tile` with one record's weights from (top, left) on.
void expand_record(const RecordLayout& layout, const std::byte* record, int64_t top, int64_t left,
                   const Tensor& tile) {
  if (layout.run % kStepColumns != 0 || layout.columns % kStepColumns != 0)
    return expand_slowly(layout, record, top, left, tile);
  with_type(tile.dtype, [&]<typename T>(T) {
    using enum Quantization;
    const auto expand = layout.format == nf4          ? expand_steps<nf4, T>
                        : layout.format == nf4_single ? expand_steps<nf4_single, T>
                        : layout.format == mxfp4      ? expand_steps<mxfp4, T>
                                                      : expand_steps<fp8, T>;
    expand(layout, record, top, left, tile);
  });
}

}  // namespace
}  // namespace strata::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strata::cpu {
namespace {

// A row of a quantized weight, as a row of one of its records.
struct RecordRow {
  const RecordLayout* layout;
  const std::byte* record;
  int64_t row;

  RecordRow(const QuantizedWeight& weight, int64_t index)
      : layout(weight.parts.data()),
        record(weight.records + index / weight.rows() * weight.bytes()),
        row(index % weight.rows()) {
    for (; row >= layout->rows; ++layout) {
      row -= layout->rows;
      record += layout->bytes();
    }
  }

  const std::byte* codes() const {
    return record + layout->codes_offset() + row * layout->code_bytes_in_row();
  }
};

}  // namespace

HWY_EXPORT(expand_record);

ConstTensor dequantize(const QuantizedBlock& block, int64_t columns, const Tensor& room) {
  // A scale may be denormal where its weights are not.
  const DenormalScope scope(Denormals::keep);
  const int64_t left = block.left / kTileMargin * kTileMargin;
  const int64_t end = std::min(round_up(block.left + columns, kTileMargin), block.weight.parts[0].columns);
  for (int64_t done = 0; done < room.rows;) {
    const auto [layout, record, row] = RecordRow(block.weight, block.top + done);
    const int64_t count = std::min(layout->rows - row, room.rows - done);
    const Tensor tile = room.slice_rows(done, count).slice_columns(0, end - left);
    HWY_DYNAMIC_DISPATCH(expand_record)(*layout, record, row, left, tile);
    done += count;
  }
  return room.slice_columns(block.left - left, columns);
}

std::span<const std::byte> codes_of(const QuantizedBlock& block, int64_t rows) {
  if (rows == 0) return {};
  const RecordRow last(block.weight, block.top + rows - 1);
  return {RecordRow(block.weight, block.top).codes(), last.codes() + last.layout->code_bytes_in_row()};
}

}  // namespace strata::cpu
#endif
