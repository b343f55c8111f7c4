#include "core/quantized.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "core/fp8_ops.h"

namespace strata {
namespace {

template <typename T>
T stored_at(const std::byte* record, int64_t offset) {
  T value;
  std::memcpy(&value, record + offset, sizeof value);
  return value;
}

const std::array<float, 256>& fp8_levels() {
  static const std::array<float, 256> levels = [] {
    std::array<float, 256> all = {};
    for (int code = 0; code < 256; ++code) all[code] = decode_fp8(static_cast<uint8_t>(code), DType::e4m3);
    return all;
  }();
  return levels;
}

void round_to(DType dtype, std::span<float> values) {
  constexpr int64_t kRun = 256;
  uint16_t halves[kRun];
  for (int64_t first = 0; dtype != DType::f32 && first < std::ssize(values); first += kRun) {
    const int64_t count = std::min(kRun, std::ssize(values) - first);
    encode_floats(&values[first], dtype, count, halves);
    decode_floats(halves, dtype, count, &values[first]);
  }
}

}  // namespace

std::string_view name_of(Quantization format) {
  return format == Quantization::fp8 ? "FP8" : format == Quantization::mxfp4 ? "MXFP4" : "NF4";
}

RecordLayout record_layout(Quantization format, int64_t matrix_rows, int64_t matrix_columns, int64_t rows,
                           int64_t columns) {
  int64_t run = block_of(format);
  if (is_nf4(format)) run = std::gcd(run, matrix_columns);
  if (columns < matrix_columns) run = std::gcd(run, columns);
  // Rows that start anywhere may touch one nested scale more than they fill.
  const int64_t nested = std::min(divide_up(matrix_rows * matrix_columns, kNestedWeights),
                                  divide_up(rows * matrix_columns, kNestedWeights) + 1);
  return {format, rows, columns, run, format == Quantization::nf4 ? nested : 0};
}

int64_t QuantizedWeight::rows() const {
  int64_t all = 0;
  for (const RecordLayout& part : parts) all += part.rows;
  return all;
}

int64_t QuantizedWeight::bytes() const {
  int64_t all = 0;
  for (const RecordLayout& part : parts) all += part.bytes();
  return all;
}

float scale_in(const RecordLayout& layout, const std::byte* record, int64_t row, int64_t index) {
  const int64_t at = layout.scales_offset() + (row * layout.scales_in_row() + index) * layout.scale_bytes();
  if (layout.scale_bytes() == 4) return stored_at<float>(record, at);
  const int64_t byte = stored_at<uint8_t>(record, at);
  if (layout.format == Quantization::mxfp4) return std::ldexp(1.0F, static_cast<int>(byte) - 127);

  // Padding may lie past the matrix's end.
  const auto header = stored_at<RecordHeader>(record, 0);
  const int64_t nested = std::min((header.origin + row * header.stride + index * layout.run) / kNestedWeights,
                                  layout.nested_scales - 1);
  return stored_at<float>(record, layout.map_offset() + 4 * byte) *
             stored_at<float>(record, layout.nested_offset() + 4 * nested) +
         header.offset;
}

void decode_row(const RecordLayout& layout, const std::byte* record, int64_t row, int64_t first_column,
                std::span<float> values) {
  const auto* codes =
      reinterpret_cast<const uint8_t*>(record + layout.codes_offset() + row * layout.code_bytes_in_row());
  const bool is_fp8 = layout.format == Quantization::fp8;
  const float* levels = is_fp8                                 ? fp8_levels().data()
                        : layout.format == Quantization::mxfp4 ? kMxfp4Levels.data()
                                                               : kNf4Levels.data();
  const int64_t end = first_column + std::ssize(values);
  float* out = values.data();
  for (int64_t column = first_column, index = column / layout.run; column < end; ++index) {
    const float scale = scale_in(layout, record, row, index);
    const int64_t stop = std::min(end, (index + 1) * layout.run);
    for (; is_fp8 && column < stop; ++column) *out++ = levels[codes[column]] * scale;
    for (; column < stop; ++column) *out++ = levels[(codes[column >> 1] >> (4 * (column & 1))) & 15] * scale;
  }
  round_to(stored_at<RecordHeader>(record, 0).decoded_as, values);
}

}  // namespace strata
