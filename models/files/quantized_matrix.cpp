#include "models/files/quantized_matrix.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"

namespace strata::models {
namespace {

RecordHeader header_of(const std::vector<std::byte>& record) {
  RecordHeader header;
  std::memcpy(&header, record.data(), sizeof header);
  return header;
}

// Member by member, which leaves the bytes between them zero.
void set_header(std::vector<std::byte>& record, const RecordHeader& header) {
  std::memcpy(record.data(), &header, offsetof(RecordHeader, decoded_as) + sizeof header.decoded_as);
}

}  // namespace

void copy_nibbles(const uint8_t* from, Range columns, uint8_t* to) {
  const int64_t whole = columns.first % 2 == 0 ? columns.count / 2 * 2 : 0;
  std::copy_n(from + columns.first / 2, whole / 2, to);
  for (int64_t column = whole; column < columns.count; ++column) {
    const int64_t source = columns.first + column, shift = 4 * (column % 2);
    const int code = (from[source / 2] >> (4 * (source % 2))) & 15;
    to[column / 2] = static_cast<uint8_t>((to[column / 2] & ~(15 << shift)) | code << shift);
  }
}

QuantizedMatrix::QuantizedMatrix(Quantization format, int64_t rows, int64_t columns, DType decoded_as)
    : layout_(record_layout(format, rows, columns, rows, columns)), record_(layout_.bytes()) {
  set_header(record_, {.stride = columns, .decoded_as = decoded_as});
}

std::span<uint8_t> QuantizedMatrix::codes(int64_t row) {
  const int64_t bytes = layout_.code_bytes_in_row();
  return {reinterpret_cast<uint8_t*>(&record_[layout_.codes_offset() + row * bytes]),
          static_cast<size_t>(bytes)};
}

std::span<uint8_t> QuantizedMatrix::scales(int64_t row) {
  const int64_t bytes = layout_.scales_in_row() * layout_.scale_bytes();
  return {reinterpret_cast<uint8_t*>(&record_[layout_.scales_offset() + row * bytes]),
          static_cast<size_t>(bytes)};
}

void QuantizedMatrix::set_nested_scales(std::span<const float, 256> map, std::span<const float> scales,
                                        float offset) {
  STRATA_CHECK(layout_.format == Quantization::nf4 && std::ssize(scales) == layout_.nested_scales);
  std::memcpy(&record_[layout_.map_offset()], map.data(), map.size_bytes());
  std::memcpy(&record_[layout_.nested_offset()], scales.data(), scales.size_bytes());
  RecordHeader header = header_of(record_);
  header.offset = offset;
  set_header(record_, header);
}

void QuantizedMatrix::decode(int64_t first, std::span<float> values) const {
  while (!values.empty()) {
    const int64_t column = first % layout_.columns;
    const int64_t count = std::min(layout_.columns - column, std::ssize(values));
    decode_row(layout_, record_.data(), first / layout_.columns, column, values.first(count));
    first += count;
    values = values.subspan(count);
  }
}

std::vector<std::byte> QuantizedMatrix::cut(Range rows, Range columns, const RecordLayout& layout) const {
  STRATA_CHECK(layout.format == layout_.format);
  STRATA_CHECK(layout_.run % layout.run == 0 && (columns.empty() || columns.first % layout.run == 0));
  std::vector<std::byte> record(layout.bytes());
  if (rows.empty() || columns.empty()) return record;
  const int64_t origin = rows.first * layout_.columns + columns.first;
  const Range nested = overlap({origin / kNestedWeights, layout.nested_scales}, {0, layout_.nested_scales});
  std::copy_n(record_.begin(), layout.nested_offset(), record.begin());
  if (!nested.empty())
    std::copy_n(&record_[layout_.nested_offset() + 4 * nested.first], 4 * nested.count,
                &record[layout.nested_offset()]);
  RecordHeader header = header_of(record_);
  header.origin = origin % kNestedWeights;
  set_header(record, header);

  constexpr std::byte kTwoNf4Zeros{0x77};
  if (is_nf4(layout.format)) std::fill(record.begin() + layout.codes_offset(), record.end(), kTwoNf4Zeros);
  const int64_t size = layout.scale_bytes(), scales = divide_up(columns.count, layout.run);
  for (int64_t row = 0; row < rows.count; ++row) {
    const std::byte* from =
        &record_[layout_.scales_offset() + (rows.first + row) * layout_.scales_in_row() * size];
    std::byte* to = &record[layout.scales_offset() + row * layout.scales_in_row() * size];
    if (layout.run == layout_.run) {
      std::copy_n(from + columns.first / layout.run * size, scales * size, to);
    } else {
      for (int64_t index = 0; index < scales; ++index)
        std::copy_n(from + (columns.first + index * layout.run) / layout_.run * size, size,
                    to + index * size);
    }

    from = &record_[layout_.codes_offset() + (rows.first + row) * layout_.code_bytes_in_row()];
    to = &record[layout.codes_offset() + row * layout.code_bytes_in_row()];
    if (layout.format == Quantization::fp8) {
      std::copy_n(from + columns.first, columns.count, to);
    } else {
      copy_nibbles(reinterpret_cast<const uint8_t*>(from), columns, reinterpret_cast<uint8_t*>(to));
    }
  }
  return record;
}

}  // namespace strata::models
