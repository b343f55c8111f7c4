#include "models/files/quantized_tensor.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/error.h"
#include "core/text.h"

namespace strata::models {
namespace {

constexpr int64_t kElementsPerRead = int64_t{1} << 17;  // small enough to stay in cache between two passes
constexpr int64_t kNf4Block = block_of(Quantization::nf4), kFp8Block = block_of(Quantization::fp8);

// A code's bits, moved to the ends of fp32's fields, lack only the difference of the exponents' biases.
constexpr std::array<float, 256> kFp8Levels = [] {
  std::array<float, 256> levels = {};
  for (uint32_t code = 0; code < 256; ++code)
    levels[code] = std::bit_cast<float>((code & 0x80U) << 24 | (code & 0x7fU) << 20) * 0x1p120F;
  return levels;
}();

// The blocks of `size` that hold those elements.
Range blocks_of(Range elements, int64_t size) {
  return {elements.first / size, divide_up(elements.end(), size) - elements.first / size};
}

std::vector<float> floats_at(const TensorInFile& source, Range elements) {
  std::vector<float> values(elements.count);
  source.read_floats(elements.first, values);
  return values;
}

void check_scales(const QuantizedTensor& tensor, std::span<const float> scales, int64_t first) {
  const float level = tensor.format == Quantization::fp8 ? 448 : tensor.format == Quantization::mxfp4 ? 6 : 1;
  const float largest = tensor.decoded_as == DType::f16    ? 65504
                        : tensor.decoded_as == DType::bf16 ? bf16_to_float(0x7f7f)
                                                           : std::numeric_limits<float>::max();
  const auto bad =
      std::ranges::find_if(scales, [&](float scale) { return !(std::fabs(scale) * level <= largest); });
  if (bad == scales.end()) return;
  throw InputError(
      "{}: scale {} of tensor {} comes to {}, which gives weights that are not finite. Download or quantize "
      "the model again.",
      tensor.scales.file->path().string(), first + (bad - scales.begin()), quote(tensor.scales.tensor->name),
      *bad);
}

std::vector<float> read_scales(const QuantizedTensor& tensor, Range indices) {
  std::vector<float> scales(indices.count);
  if (tensor.format == Quantization::nf4) {
    constexpr int64_t kNestedBlocks = kNestedWeights / kNf4Block;
    const Range nested_indices = blocks_of(indices, kNestedBlocks);
    const std::vector<float> map = floats_at(tensor.nested_map, {0, 256}),
                             nested = floats_at(tensor.nested_scales, nested_indices);
    const std::vector<uint8_t> bytes = tensor.scales.read_bytes(indices);
    for (int64_t i = 0; i < indices.count; ++i) {
      scales[i] = map[bytes[i]] * nested[(indices.first + i) / kNestedBlocks - nested_indices.first] +
                  tensor.nested_offset;
    }
  } else if (float_dtype_of(tensor.scales.tensor->type)) {
    tensor.scales.read_floats(indices.first, scales);
  } else {
    std::ranges::transform(tensor.scales.read_bytes(indices), scales.begin(), [](uint32_t exponent) {
      return exponent == 0 ? 0x1p-127F : std::bit_cast<float>(exponent << 23);
    });
  }
  check_scales(tensor, scales, indices.first);
  return scales;
}

std::vector<uint8_t> read_fp8_codes(const QuantizedTensor& tensor, Range elements) {
  std::vector<uint8_t> codes = tensor.codes.read_bytes(elements);
  for (const int nan : {0x7f, 0xff}) {
    const auto* found = static_cast<const uint8_t*>(std::memchr(codes.data(), nan, codes.size()));
    if (found == nullptr) continue;
    throw InputError("{}: element {} of tensor {} is NaN. Download or quantize the model again.",
                     tensor.codes.file->path().string(), elements.first + (found - codes.data()),
                     quote(tensor.codes.tensor->name));
  }
  return codes;
}

// The scales of some rows of an FP8 tensor.
class Fp8Scales {
 public:
  Fp8Scales(const QuantizedTensor& tensor, Range rows)
      : grid_(tensor.grid),
        first_(start_of(rows.first)),
        scales_(read_scales(tensor, {first_, start_of(rows.end() - 1) + grid_.columns - first_})) {}

  float at(int64_t row, int64_t block) const {
    return scales_[start_of(row) - first_ + std::min(block, grid_.columns - 1)];
  }

 private:
  int64_t start_of(int64_t row) const {
    const int64_t in_grid = std::min(row % grid_.matrix_rows / kFp8Block, grid_.rows - 1);
    return (row / grid_.matrix_rows * grid_.rows + in_grid) * grid_.columns;
  }

  QuantizedTensor::Grid grid_;
  int64_t first_;
  std::vector<float> scales_;
};

void decode_fp8(const QuantizedTensor& tensor, Range elements, float* values) {
  const std::vector<uint8_t> codes = read_fp8_codes(tensor, elements);
  const Fp8Scales scales(tensor, blocks_of(elements, tensor.columns));
  for (int64_t done = 0; done < elements.count;) {
    const int64_t row = (elements.first + done) / tensor.columns,
                  column = (elements.first + done) % tensor.columns;
    const float scale = scales.at(row, column / kFp8Block);
    const int64_t end =
        done + std::min({kFp8Block - column % kFp8Block, tensor.columns - column, elements.count - done});
    for (; done < end; ++done) values[done] = kFp8Levels[codes[done]] * scale;
  }
}

// NF4 has the first of two codes in the high nibble, and MXFP4 and records have it in the low one.
std::vector<uint8_t> read_nibbles(const QuantizedTensor& tensor, Range elements) {
  std::vector<uint8_t> codes = tensor.codes.read_bytes(blocks_of(elements, 2));
  if (tensor.format == Quantization::mxfp4) return codes;
  constexpr uint64_t kLow = 0x0f0f0f0f0f0f0f0f;
  uint8_t *at = codes.data(), *const end = at + codes.size();
  for (uint64_t word = 0; end - at >= 8; at += 8) {
    std::memcpy(&word, at, sizeof word);
    word = (word & kLow) << 4 | (word >> 4 & kLow);
    std::memcpy(at, &word, sizeof word);
  }
  for (; at < end; ++at) *at = std::rotl(*at, 4);
  return codes;
}

// A block has only 16 different weights, so those are what is multiplied and rounded.
void decode_nibbles(const QuantizedTensor& tensor, Range elements, float* values) {
  const int64_t size = block_of(tensor.format);
  const Range blocks = blocks_of(elements, size);
  const std::vector<float> scales = read_scales(tensor, blocks);
  const std::array<float, 16> levels = tensor.format == Quantization::mxfp4 ? kMxfp4Levels : kNf4Levels;
  std::vector<float> weights(16 * blocks.count);
  for (int64_t block = 0; block < blocks.count; ++block) {
    const float scale = scales[block];
    for (int code = 0; code < 16; ++code) weights[16 * block + code] = levels[code] * scale;
  }
  if (tensor.decoded_as != DType::f32) {
    std::vector<uint16_t> halves(weights.size());
    encode_floats(weights.data(), tensor.decoded_as, std::ssize(weights), halves.data());
    decode_floats(halves.data(), tensor.decoded_as, std::ssize(weights), weights.data());
  }

  const std::vector<uint8_t> codes = read_nibbles(tensor, elements);
  const uint8_t* pair = codes.data();
  for (int64_t block = 0; block < blocks.count; ++block) {
    const float* own = &weights[16 * block];
    const Range run = overlap(elements, {(blocks.first + block) * size, size});
    float* const end = values + run.count;
    if (run.first % 2 != 0) *values++ = own[*pair++ >> 4];
    for (; end - values >= 2; ++pair, values += 2) {
      const uint8_t both = *pair;
      values[0] = own[both & 15];
      values[1] = own[both >> 4];
    }
    if (values < end) *values++ = own[*pair & 15];
  }
}

// Some rows of a tensor that go to a matrix: every `step`-th of `from`.
struct RowBand {
  Range from, to;
  int64_t step = 1;

  Range elements(int64_t columns) const { return {from.first * columns, from.count * columns}; }
};

void copy_fp8_rows(const QuantizedTensor& tensor, const RowBand& band, QuantizedMatrix& matrix) {
  const std::vector<uint8_t> codes = read_fp8_codes(tensor, band.elements(tensor.columns));
  const Fp8Scales scales(tensor, band.from);
  for (int64_t i = 0; i < band.to.count; ++i) {
    std::copy_n(&codes[i * band.step * tensor.columns], tensor.columns,
                matrix.codes(band.to.first + i).data());
    uint8_t* to = matrix.scales(band.to.first + i).data();
    for (int64_t block = 0; block * kFp8Block < tensor.columns; ++block) {
      const float scale = scales.at(band.from.first + i * band.step, block);
      std::memcpy(to + block * sizeof scale, &scale, sizeof scale);
    }
  }
}

void copy_nibble_rows(const QuantizedTensor& tensor, const RowBand& band, QuantizedMatrix& matrix) {
  const RecordLayout& layout = matrix.layout();
  const int64_t block = block_of(tensor.format), width = layout.scale_bytes();
  const Range elements = band.elements(tensor.columns), blocks = blocks_of(elements, block);
  read_scales(tensor, blocks);  // which checks them
  const std::vector<uint8_t> codes = read_nibbles(tensor, elements),
                             scales = tensor.scales.read_bytes({blocks.first * width, blocks.count * width});
  for (int64_t i = 0; i < band.to.count; ++i) {
    const int64_t start = elements.first + i * band.step * tensor.columns;
    const std::span<uint8_t> own_codes = matrix.codes(band.to.first + i),
                             own_scales = matrix.scales(band.to.first + i);
    copy_nibbles(codes.data(), {start - elements.first / 2 * 2, tensor.columns}, own_codes.data());
    const auto scale_of = [&](int64_t element) { return &scales[(element / block - blocks.first) * width]; };
    if (layout.run == block) {
      std::copy_n(scale_of(start), own_scales.size(), own_scales.data());
      continue;
    }
    for (int64_t index = 0; index < layout.scales_in_row(); ++index)
      std::copy_n(scale_of(start + index * layout.run), width, &own_scales[index * width]);
  }
}

}  // namespace

void TensorInFile::read_floats(int64_t first, std::span<float> values) const {
  const DType stored = float_dtype_of(tensor->type).value();
  const int64_t width = size_of(stored), start = tensor->offset + first * width, total = std::ssize(values);
  if (stored == DType::f32) return file->read_at(start, values.data(), total * width);
  std::vector<uint16_t> halves(std::min(kElementsPerRead, total));
  for (int64_t done = 0; done < total; done += kElementsPerRead) {
    const int64_t count = std::min(kElementsPerRead, total - done);
    file->read_at(start + done * width, halves.data(), count * width);
    decode_floats(halves.data(), stored, count, values.data() + done);
  }
}

std::vector<uint8_t> TensorInFile::read_bytes(Range bytes) const {
  STRATA_CHECK(bytes.first >= 0 && bytes.end() <= tensor->bytes);
  std::vector<uint8_t> contents(bytes.count);
  file->read_at(tensor->offset + bytes.first, contents.data(), bytes.count);
  return contents;
}

void QuantizedTensor::decode(int64_t first, std::span<float> values) const {
  for (int64_t done = 0; done < std::ssize(values); done += kElementsPerRead) {
    const Range elements = {first + done, std::min(kElementsPerRead, std::ssize(values) - done)};
    (format == Quantization::fp8 ? decode_fp8 : decode_nibbles)(*this, elements, &values[done]);
  }
}

QuantizedMatrix QuantizedTensor::read_matrix(int64_t first_row, int64_t step, int64_t count) const {
  QuantizedMatrix matrix(format, count, columns, decoded_as);
  const int64_t band_rows = divide_up(2 * kElementsPerRead, step * columns);
  for (int64_t top = 0; top < count; top += band_rows) {
    const int64_t height = std::min(band_rows, count - top);
    const RowBand band = {{first_row + top * step, (height - 1) * step + 1}, {top, height}, step};
    (format == Quantization::fp8 ? copy_fp8_rows : copy_nibble_rows)(*this, band, matrix);
  }
  if (format == Quantization::nf4) {
    STRATA_CHECK(count == rows);
    const std::vector<float> map = floats_at(nested_map, {0, 256});
    matrix.set_nested_scales(std::span<const float, 256>(map),
                             floats_at(nested_scales, {0, matrix.layout().nested_scales}), nested_offset);
  }
  return matrix;
}

}  // namespace strata::models
