#pragma once

// Frozen weights in a few bits. A *record* holds one rectangle of a quantized matrix with all that decoding
// it takes, so to everything but the products it is just bytes. Records never reach a user's files.
//
// A weight is level(code) * scale in fp32, rounded to nearest in the header's `decoded_as`, and then in the
// product's dtype. No multiplication is fused with an addition. A record of zero bytes decodes to zeros.

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "core/tensor.h"

namespace strata {

enum class Quantization : uint8_t {
  nf4,         // a scale is a byte: map[byte] * nested[its block / 256] + offset
  nf4_single,  // without that double quantization: a scale is fp32
  mxfp4,       // the codes are E2M1, and a scale is a byte: 2^(byte - 127)
  fp8,         // the codes are E4M3, and a scale is fp32
};

constexpr bool is_nf4(Quantization format) {
  return format == Quantization::nf4 || format == Quantization::nf4_single;
}

std::string_view name_of(Quantization format);  // "NF4", "MXFP4" or "FP8"

constexpr std::array<float, 16> kNf4Levels = {-1.0F,         -0.696192801F, -0.525073051F,  -0.394917488F,
                                              -0.284441382F, -0.18477343F,  -0.0910500363F, 0.0F,
                                              0.0795802996F, 0.160930201F,  0.246112302F,   0.337915242F,
                                              0.440709829F,  0.562617004F,  0.722956836F,   1.0F};
constexpr std::array<float, 16> kMxfp4Levels = {0.0F,  0.5F,  1.0F,  1.5F,  2.0F,  3.0F,  4.0F,  6.0F,
                                                -0.0F, -0.5F, -1.0F, -1.5F, -2.0F, -3.0F, -4.0F, -6.0F};

// How many neighbours in a row share a scale. NF4's blocks run on from one row into the next.
constexpr int64_t block_of(Quantization format) {
  return format == Quantization::fp8 ? 128 : format == Quantization::mxfp4 ? 32 : 64;
}
constexpr int64_t kNestedWeights = int64_t{64} * 256;  // that share one of NF4's nested scales

struct RecordHeader {
  // The weight (row, column) has the nested scale (origin + row * stride + column) / kNestedWeights.
  int64_t origin = 0, stride = 0;
  float offset = 0;
  DType decoded_as = DType::f32;  // or bf16 or f16
};

// A record is its header, NF4's map [256] and nested scales in fp32, the scales, and the codes.
struct RecordLayout {
  static constexpr int64_t kAlignmentBytes = 64;  // of each of those

  Quantization format = Quantization::nf4;
  int64_t rows = 0, columns = 0;

  // Each row has a scale for every so many columns. It is block_of(format), or a smaller power of two where
  // rows start in the middle of a block, whose scale is then repeated.
  int64_t run = 1;
  int64_t nested_scales = 0;

  constexpr int64_t scales_in_row() const { return divide_up(columns, run); }
  constexpr int64_t scale_bytes() const {
    return format == Quantization::nf4 || format == Quantization::mxfp4 ? 1 : 4;
  }
  // Of two 4-bit codes the first is the low nibble.
  constexpr int64_t code_bytes_in_row() const {
    return format == Quantization::fp8 ? columns : divide_up(columns, 2);
  }

  // In bytes from the record's start.
  constexpr int64_t map_offset() const { return kAlignmentBytes; }
  constexpr int64_t nested_offset() const { return map_offset() + (format == Quantization::nf4 ? 1024 : 0); }
  constexpr int64_t scales_offset() const { return nested_offset() + aligned(4 * nested_scales); }
  constexpr int64_t codes_offset() const {
    return scales_offset() + aligned(rows * scales_in_row() * scale_bytes());
  }
  constexpr int64_t bytes() const { return codes_offset() + aligned(rows * code_bytes_in_row()); }

  bool operator==(const RecordLayout&) const = default;

 private:
  static constexpr int64_t aligned(int64_t bytes) { return round_up(bytes, kAlignmentBytes); }
};

// The layout of so many rows of `columns` each, of a matrix whose ranks cut it at multiples of that.
RecordLayout record_layout(Quantization format, int64_t matrix_rows, int64_t matrix_columns, int64_t rows,
                           int64_t columns);

// What stands for the data of a product's `weight`, which then has only a shape and a dtype. Its rows are
// those of records that lie end to end. Their layouts are `parts`, repeated until the rows are full: once
// for each expert.
struct QuantizedWeight {
  const std::byte* records = nullptr;   // aligned as a RecordLayout's members are
  std::span<const RecordLayout> parts;  // on the host; valid until the stream has passed the op

  bool empty() const { return parts.empty(); }

  // Of one repetition.
  int64_t rows() const;
  int64_t bytes() const;
};

// For the host, and not for speed. `index` counts a row's scales.
float scale_in(const RecordLayout& layout, const std::byte* record, int64_t row, int64_t index);

// The weights of a row from `first_column` on, in the header's `decoded_as`.
void decode_row(const RecordLayout& layout, const std::byte* record, int64_t row, int64_t first_column,
                std::span<float> values);

}  // namespace strata
